//! Builds the Kubernetes objects for one deployment. Nothing here does any I/O.
//!
//! The operator's pod template supplies the image, credentials, security settings and node placement. This module adds
//! what depends on the deployment.

use gauntlet_proto::v1::{DeploymentSpec, Endpoint};
use gauntlet_requests::engine::VllmArgs;
use gauntlet_spine::deployment_id::DEPLOYMENT_VARIABLE;
use gauntlet_spine::replicas::START_TIMEOUT;
use gauntlet_spine::trace;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::sizes::Size;
use super::{Args, names};
use crate::backend::UNLISTED_FOR;
use crate::store::Desired;

pub const PORT: u16 = 8000;
pub const CONTAINER: &str = "main";
pub const ENGINE_CONTAINER: &str = "engine";
/// The template mounts one volume here in both containers.
const ENGINE_VOLUME: &str = "/run/engine";
/// The network policy lets pods with this label reach each other on any port.
const SPANS_NODES: &str = "gauntlet/spans-nodes";
const SCORER: &str = "gauntlet/scorer";
const SETTINGS: &str = "gauntlet/settings";
const ENDPOINT_KEYS: &str = "gauntlet-endpoint-keys";
const FILES: &str = "/run/gauntlet";

pub struct Manifests<'a> {
    pub desired: &'a Desired,
    pub args: &'a Args,
    pub size: Size,
    /// The allowed host of its endpoint, if it has one.
    pub host: Option<String>,
    pub drain_seconds: u32,
    pub adapter_memory_mib: u32,
    pub vllm: &'a VllmArgs,
    pub has_tls: bool,
}

pub fn template_name(spec: &DeploymentSpec) -> String {
    match spec {
        DeploymentSpec { quantize_job: Some(_), .. } => "gauntlet-quantize-job".into(),
        DeploymentSpec { build_job: Some(_), .. } => "gauntlet-build-job".into(),
        DeploymentSpec { race_job: Some(_), .. } => "gauntlet-race-job".into(),
        DeploymentSpec { endpoint: Some(_), .. } => "gauntlet-relay".into(),
        _ if spec.has_external_engine() => format!("gauntlet-{}-replica", spec.engine),
        _ => "gauntlet-replica".into(),
    }
}

pub fn grace_seconds(drain_seconds: u32) -> u64 {
    UNLISTED_FOR.as_secs() + u64::from(drain_seconds) + 5
}

impl Manifests<'_> {
    pub fn deployment(&self, template: &Value, replicas: u32) -> DynamicObject {
        let spec = json!({
            "replicas": replicas,
            "selector": {"matchLabels": names::selector(&self.desired.id)},
            "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "revisionHistoryLimit": 1,
            "template": self.replica_pod(template),
        });
        self.object("apps/v1", "Deployment", spec)
    }

    /// Each replica is a run of consecutive pods, which find the first of them by its stable name.
    pub fn stateful_set(&self, template: &Value, replicas: u32) -> DynamicObject {
        let mut pod = self.replica_pod(template);
        pod["metadata"]["labels"][SPANS_NODES] = "true".into();
        let spec = json!({
            "replicas": replicas * self.nodes(),
            "selector": {"matchLabels": names::selector(&self.desired.id)},
            "serviceName": names::name_of(&self.desired.id),
            "podManagementPolicy": "Parallel",
            "revisionHistoryLimit": 1,
            "template": pod,
        });
        self.object("apps/v1", "StatefulSet", spec)
    }

    fn nodes(&self) -> u32 {
        self.args.nodes_of(&self.desired.spec)
    }

    fn replica_pod(&self, template: &Value) -> Value {
        let mut pod = self.pod(template, self.replica_args());
        pod["spec"]["terminationGracePeriodSeconds"] = grace_seconds(self.drain_seconds).into();
        let (health, container) = (self.health(), &mut pod["spec"]["containers"][0]);
        container["lifecycle"]["preStop"] = json!({"sleep": {"seconds": UNLISTED_FOR.as_secs()}});
        container["livenessProbe"] = json!({"httpGet": health, "periodSeconds": 5, "timeoutSeconds": 5});
        if self.nodes() > 1 {
            push(
                &mut container["env"],
                json!({"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}),
            );
            push(&mut container["args"], "--pod-name=$(POD_NAME)".into());
        }
        if self.desired.is_scorer() && !self.args.scorer_gpu_resource.is_empty() {
            pod["metadata"]["labels"][SCORER] = "true".into();
            let together =
                json!({"labelSelector": {"matchLabels": {SCORER: "true"}}, "topologyKey": "kubernetes.io/hostname"});
            let preferred =
                &mut pod["spec"]["affinity"]["podAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"];
            push(preferred, json!({"weight": 100, "podAffinityTerm": together}));
        }
        self.add_files(&mut pod);
        pod
    }

    /// The Service is headless, since the gateways balance across the pods themselves.
    pub fn service(&self) -> DynamicObject {
        let ports = [json!({"name": "api", "port": PORT, "targetPort": "api"})];
        let mut spec = json!({"clusterIP": "None", "selector": names::selector(&self.desired.id), "ports": ports});
        // The first pod of a replica is not ready until the others have found it.
        if self.nodes() > 1 {
            spec["publishNotReadyAddresses"] = true.into();
        }
        self.object("v1", "Service", spec)
    }

    /// The Job is not retried, since the pipeline stage that asked for it has its own retries.
    pub fn job(&self, template: &Value) -> DynamicObject {
        let flag = if self.desired.spec.quantize_job.is_some() { "--once" } else { "--in-job" };
        let mut pod = self.pod(template, vec![flag.into()]);
        pod["spec"]["restartPolicy"] = "Never".into();
        self.object("batch/v1", "Job", json!({"backoffLimit": 0, "template": pod}))
    }

    fn object(&self, version: &str, kind: &str, spec: Value) -> DynamicObject {
        let name = names::name_of(&self.desired.id);
        let mut object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec});
        names::mark(&mut object["metadata"], &self.desired.id);
        serde_json::from_value(object).expect("it has a kind and a name")
    }

    /// The API server has validated `template`, so it has at least one container.
    fn pod(&self, template: &Value, args: Vec<String>) -> Value {
        let (mut pod, Size { memory, disk, gpu_memory, engine_memory }) = (template.clone(), self.size);
        names::mark(&mut pod["metadata"], &self.desired.id);
        let container = &mut pod["spec"]["containers"][0];
        container["name"] = CONTAINER.into();
        push(&mut container["args"], format!("--listen=$(POD_IP):{PORT}").into());
        args.iter().for_each(|arg| push(&mut container["args"], literal(arg)));
        push(
            &mut container["env"],
            json!({"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}),
        );
        push(&mut container["env"], json!({"name": trace::ENVIRONMENT_VARIABLE, "value": self.desired.traceparent}));
        if !self.desired.is_pool() {
            push(&mut container["env"], json!({"name": DEPLOYMENT_VARIABLE, "value": self.desired.id}));
        }
        push(&mut container["ports"], json!({"name": "api", "containerPort": PORT}));
        container["startupProbe"] =
            json!({"httpGet": self.health(), "periodSeconds": 1, "failureThreshold": START_TIMEOUT.as_secs()});
        container["readinessProbe"] = json!({"httpGet": self.health(), "periodSeconds": 2, "timeoutSeconds": 5});
        container["terminationMessagePolicy"] = "FallbackToLogsOnError".into();

        let resources = &mut container["resources"];
        resources["requests"]["ephemeral-storage"] = format!("{disk}Mi").into();
        // Adapters come and go while a pool's pod runs, so it may grow by their budget.
        let adapters = if self.desired.is_pool() && gpu_memory.is_none() { self.adapter_memory_mib.into() } else { 0 };
        for (bound, memory) in [("requests", memory), ("limits", memory + adapters)] {
            resources[bound]["memory"] = format!("{memory}Mi").into();
        }
        let runs_model = if engine_memory.is_some() { ENGINE_CONTAINER } else { CONTAINER };
        for container in
            pod["spec"]["containers"].as_array_mut().into_iter().flatten().filter(|it| it["name"] == runs_model)
        {
            if let Some(mib) = engine_memory {
                container["resources"]["requests"]["memory"] = format!("{mib}Mi").into();
            }
            for bound in ["requests", "limits"].into_iter().filter(|_| gpu_memory.is_some()) {
                let count = self.desired.spec.gpu_count() / self.nodes();
                container["resources"][bound][self.args.gpu_resource_of(self.desired)] = count.to_string().into();
            }
        }
        if let Some(mib) = gpu_memory.filter(|_| !self.args.gpu_memory_label.is_empty()) {
            let is_enough =
                json!({"key": self.args.gpu_memory_label, "operator": "Gt", "values": [(mib - 1).to_string()]});
            require_of_node(&mut pod, &is_enough);
        }
        pod
    }

    fn health(&self) -> Value {
        json!({"path": "/health", "port": "api", "scheme": if self.has_tls { "HTTPS" } else { "HTTP" }})
    }

    fn replica_args(&self) -> Vec<String> {
        let (spec, has_gpus) = (&self.desired.spec, self.size.gpu_memory.is_some());
        let device = if has_gpus && !spec.has_external_engine() { "cuda" } else { "cpu" };
        let mut args = vec![format!("--device={device}"), format!("--drain-seconds={}", self.drain_seconds)];
        args.extend(self.desired.sharing_args(self.adapter_memory_mib));
        if spec.has_external_engine() {
            args.extend(self.desired.engine_args(self.vllm));
            args.push(format!("--engine-volume={ENGINE_VOLUME}"));
            args.extend(has_gpus.then(|| "--engine-has-gpus".into()));
            args.extend((self.nodes() > 1).then(|| format!("--nodes={}", self.nodes())));
        }
        args.extend(spec.chat_settings.as_ref().map(|_| format!("--settings={FILES}/settings.json")));
        if let Some(Endpoint { url, key_secret }) = &spec.endpoint {
            args.extend((!key_secret.is_empty()).then(|| format!("--endpoint-key-file={FILES}/key")));
            args.extend([format!("--endpoint={url}"), "--".into(), spec.endpoint_model.clone()]);
        } else {
            let mut keys = spec.artifacts();
            args.extend(["--from-store".into()].into_iter().chain(keys.next().cloned()));
            args.extend(keys.map(|key| format!("--reward-model={key}")));
        }
        args
    }

    /// Mounts the deployment's chat settings and its endpoint's API key, but no other endpoint's key.
    fn add_files(&self, pod: &mut Value) {
        let (spec, mut sources) = (&self.desired.spec, Vec::new());
        if let Some(settings) = &spec.chat_settings {
            pod["metadata"]["annotations"][SETTINGS] = gauntlet_proto::json::to_value(settings).to_string().into();
            let field = json!({"fieldPath": format!("metadata.annotations['{SETTINGS}']")});
            sources.push(json!({"downwardAPI": {"items": [{"path": "settings.json", "fieldRef": field}]}}));
        }
        if let Some((host, endpoint)) =
            self.host.as_ref().zip(spec.endpoint.as_ref().filter(|it| !it.key_secret.is_empty()))
        {
            let key = format!("{}.{}", host.replace([':', '[', ']'], "_"), endpoint.key_secret);
            // The secret is optional, or a misspelt name would leave the pod waiting with no cause in its status.
            sources.push(
                json!({"secret": {"name": ENDPOINT_KEYS, "optional": true, "items": [{"key": key, "path": "key"}]}}),
            );
        }
        if !sources.is_empty() {
            push(&mut pod["spec"]["volumes"], json!({"name": "deployment", "projected": {"sources": sources}}));
            let mount = json!({"name": "deployment", "mountPath": FILES, "readOnly": true});
            push(&mut pod["spec"]["containers"][0]["volumeMounts"], mount);
        }
    }
}

/// Escapes `$`. Otherwise Kubernetes would expand `$(NAME)` in a submitter's text, which could reveal a secret.
fn literal(text: &str) -> Value {
    text.replace('$', "$$").into()
}

fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}

/// Adds `expression` to the pod's node affinity. A node only has to match one term, so every term gets it.
fn require_of_node(pod: &mut Value, expression: &Value) {
    let required = &mut pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    match required["nodeSelectorTerms"].as_array_mut() {
        Some(terms) => terms.iter_mut().for_each(|term| push(&mut term["matchExpressions"], expression.clone())),
        None => required["nodeSelectorTerms"] = json!([{"matchExpressions": [expression]}]),
    }
}
