# Holds the namespace's pods to the Pod Security level `restricted`, except that a pod in a user namespace of its own
# may do without seccomp and AppArmor. The deployer may make pods, so this is what keeps those from being privileged.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gauntlet-sandboxes}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods, pods/ephemeralcontainers]}
  variables:
    - name: containers
      expression: >-
        object.spec.containers + object.spec.?initContainers.orValue([]) + object.spec.?ephemeralContainers.orValue([])
    - name: contexts
      expression: ([object.spec] + variables.containers).map(it, it.?securityContext.orValue({}))
  validations:
    - message: a pod may not share the node's namespaces or ports
      expression: >-
        !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false) &&
        !object.spec.?hostIPC.orValue(false) &&
        variables.containers.all(it, it.?ports.orValue([]).all(port, port.?hostPort.orValue(0) == 0))
    - message: a pod may not mount that kind of volume
      expression: >-
        object.spec.?volumes.orValue([]).all(it, has(it.configMap) || has(it.csi) || has(it.downwardAPI) ||
        has(it.emptyDir) || has(it.ephemeral) || has(it.image) || has(it.persistentVolumeClaim) || has(it.projected) ||
        has(it.secret))
    - message: a container must drop all capabilities, and may not gain privileges
      expression: >-
        variables.containers.all(it, !it.?securityContext.?allowPrivilegeEscalation.orValue(true) &&
        'ALL' in it.?securityContext.?capabilities.?drop.orValue([]) &&
        it.?securityContext.?capabilities.?add.orValue([]).all(name, name == 'NET_BIND_SERVICE'))
    - message: a pod may not run as root, or set sysctls or SELinux options
      expression: >-
        object.spec.?securityContext.?runAsNonRoot.orValue(false) &&
        variables.contexts.all(it, it.?runAsNonRoot.orValue(true) && !has(it.sysctls) && !has(it.seLinuxOptions))
    - message: "a pod may be unconfined only with hostUsers: false"
      expression: >-
        !object.spec.?hostUsers.orValue(true) || object.spec.?securityContext.?seccompProfile.hasValue() &&
        variables.contexts.all(it, it.?seccompProfile.?type.orValue('') != 'Unconfined' &&
        it.?appArmorProfile.?type.orValue('') != 'Unconfined')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gauntlet-sandboxes}
spec:
  policyName: gauntlet-sandboxes
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels: {gauntlet/sandboxes: "true"}
