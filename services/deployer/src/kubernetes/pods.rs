//! Derives a deployment's state from the status of its pods. Nothing here does any I/O.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use kube::api::DynamicObject;
use serde_json::Value;

use super::manifests::{CONTAINER, ENGINE_CONTAINER, PORT};
use super::objects::Object;
use crate::backend::Observed;

const PULL_FAILURES: [&str; 4] = ["ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"];
const USUAL_WAITS: [&str; 3] = ["", "ContainerCreating", "PodInitializing"];
const MAX_CAUSES: usize = 3;

struct Trouble {
    cause: String,
    is_lasting: bool,
}

/// An unscheduled pod counts as failing if it was created by `overdue`, in seconds since the epoch. Each replica is
/// a run of `nodes` pods, and only the first of them takes requests.
pub fn observe(pods: &[Object], owner: Option<&DynamicObject>, overdue: i64, nodes: u32) -> Observed {
    let pods = || pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
    let index = |pod: &Object| pod.metadata.name.as_ref()?.rsplit('-').next()?.parse::<u32>().ok();
    let is_first = |pod: &&Object| nodes == 1 || index(pod).is_some_and(|index| index % nodes == 0);
    let machines = BTreeSet::from_iter(pods().filter_map(|pod| pod.data["spec"]["nodeName"].as_str()));
    let mut addresses: Vec<_> = pods().filter(is_first).filter_map(|pod| address(&pod.data["status"])).collect();
    addresses.sort();
    let troubles: Vec<_> = pods().filter_map(|pod| trouble(pod, overdue)).chain(owner.and_then(refusal)).collect();
    let is_failing = troubles.iter().any(|trouble| trouble.is_lasting);
    // In a rollout, the old pod and the new may each have a cause of its own.
    let causes: BTreeSet<_> =
        troubles.into_iter().filter(|it| it.is_lasting == is_failing).map(|it| it.cause).collect();
    Observed {
        addresses,
        process_id: None,
        restarts: pods().map(|pod| restarts(container(pod))).sum(),
        is_failing,
        machines: machines.into_iter().map(String::from).collect(),
        no_room_for_copy: false,
        last_error: Vec::from_iter(causes.into_iter().take(MAX_CAUSES)).join("; "),
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default().trim()
}

fn condition<'a>(status: &'a Value, kind: &str, state: &str) -> Option<&'a Value> {
    status["conditions"].as_array()?.iter().find(|it| it["type"] == kind && it["status"] == state)
}

/// Finds a container by name, since a service mesh may have added a sidecar.
fn named<'a>(containers: &'a Value, name: &str) -> &'a Value {
    containers.as_array().into_iter().flatten().find(|it| it["name"] == name).unwrap_or(&Value::Null)
}

fn container(pod: &DynamicObject) -> &Value {
    named(&pod.data["status"]["containerStatuses"], CONTAINER)
}

fn restarts(container: &Value) -> u32 {
    container["restartCount"].as_u64().unwrap_or_default() as u32
}

fn address(status: &Value) -> Option<String> {
    condition(status, "Ready", "True")?;
    Some(SocketAddr::new(text(&status["podIP"]).parse().ok()?, PORT).to_string())
}

/// Reports a Deployment that cannot create its pod, for example because of a quota or an admission policy.
fn refusal(owner: &DynamicObject) -> Option<Trouble> {
    let message = text(&condition(&owner.data["status"], "ReplicaFailure", "True")?["message"]);
    Some(Trouble { cause: format!("its pod cannot be made: {message}"), is_lasting: true })
}

fn trouble(pod: &DynamicObject, overdue: i64) -> Option<Trouble> {
    let (status, spec, container) = (&pod.data["status"], &pod.data["spec"], container(pod));
    if let Some(unscheduled) = condition(status, "PodScheduled", "False") {
        let is_lasting = pod.metadata.creation_timestamp.as_ref().is_some_and(|made| made.0.as_second() <= overdue);
        return Some(Trouble {
            cause: format!("its pod cannot be scheduled: {}", text(&unscheduled["message"])),
            is_lasting,
        });
    }
    if let Some(cause) = [CONTAINER, ENGINE_CONTAINER].into_iter().find_map(|name| why_it_cannot_start(pod, name)) {
        return Some(Trouble { cause, is_lasting: true });
    }
    let is_final = spec["restartPolicy"] == "Never";
    // A Deployment replaces an evicted pod, but keeps it on record.
    if let Some(reason) = status["reason"].as_str().filter(|_| status["phase"] == "Failed") {
        return Some(Trouble {
            cause: format!("its pod was ended: {reason}: {}", text(&status["message"])),
            is_lasting: is_final,
        });
    }
    if status["phase"] == "Succeeded" {
        return None;
    }
    // The first container reports the engine's failures, except for one that takes the engine's whole container.
    let engine = named(&status["containerStatuses"], ENGINE_CONTAINER);
    let is_engine_killed = ending(engine).is_some_and(|ending| ending["reason"] == "OOMKilled");
    let (name, container) = if is_engine_killed { (ENGINE_CONTAINER, engine) } else { (CONTAINER, container) };
    Some(Trouble {
        cause: cause_of(ending(container)?, named(&spec["containers"], name)),
        is_lasting: is_final || container["state"]["waiting"]["reason"] == "CrashLoopBackOff",
    })
}

fn why_it_cannot_start(pod: &DynamicObject, name: &str) -> Option<String> {
    let waiting = &named(&pod.data["status"]["containerStatuses"], name)["state"]["waiting"];
    let (reason, message) = (text(&waiting["reason"]), text(&waiting["message"]));
    if PULL_FAILURES.contains(&reason) {
        let image = text(&named(&pod.data["spec"]["containers"], name)["image"]);
        return Some(format!("its image {image} cannot be pulled: {reason}: {message}"));
    }
    (!USUAL_WAITS.contains(&reason) && reason != "CrashLoopBackOff")
        .then(|| format!("its container cannot start: {reason}: {message}"))
}

fn ending(container: &Value) -> Option<&Value> {
    ["state", "lastState"].into_iter().find_map(|state| container[state].get("terminated"))
}

fn cause_of(ending: &Value, container: &Value) -> String {
    if ending["reason"] == "OOMKilled" {
        let limit = container["resources"]["limits"]["memory"].as_str().unwrap_or("node's share");
        return format!("it was killed for using more than its {limit} of memory (OOMKilled)");
    }
    // The termination message holds the end of the container's log.
    let said = text(&ending["message"]).lines().rev().find_map(|line| line.strip_prefix("error: "));
    said.map_or_else(|| format!("it ended with exit code {}", ending["exitCode"]), String::from)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(status: Value) -> Object {
        let (metadata, spec) =
            (json!({"creationTimestamp": "1970-01-01T00:01:00Z"}), json!({"containers": [{"name": CONTAINER}]}));
        Object::new(serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap())
    }

    fn verdict(status: Value, overdue: i64) -> (bool, String) {
        let observed = observe(&[pod(status)], None, overdue, 1);
        (observed.is_failing, observed.last_error)
    }

    #[test]
    fn a_pod_may_wait_a_while_for_a_new_node() {
        let status = json!({"conditions": [{"type": "PodScheduled", "status": "False", "message": "no room"}]});
        let cause = "its pod cannot be scheduled: no room".to_owned();
        assert_eq!([59, 60].map(|overdue| verdict(status.clone(), overdue)), [(false, cause.clone()), (true, cause)]);
    }

    #[test]
    fn one_crash_gives_its_cause_and_only_a_loop_of_them_is_failing() {
        let last = json!({"terminated": {"exitCode": 1, "message": "loading\nerror: no such key\n"}});
        for (state, is_failing) in
            [(json!({"running": {}}), false), (json!({"waiting": {"reason": "CrashLoopBackOff"}}), true)]
        {
            let statuses = json!([{"name": "proxy"}, {"name": CONTAINER, "state": state, "lastState": last}]);
            assert_eq!(verdict(json!({"containerStatuses": statuses}), 0), (is_failing, "no such key".into()));
        }
    }

    #[test]
    fn an_engines_container_that_cannot_be_pulled_is_the_cause() {
        let engine =
            json!({"name": ENGINE_CONTAINER, "state": {"waiting": {"reason": "ErrImagePull", "message": "gone"}}});
        let (is_failing, cause) = verdict(json!({"containerStatuses": [{"name": CONTAINER}, engine]}), 0);
        assert!(is_failing && cause.ends_with("ErrImagePull: gone"), "{cause}");
    }

    #[test]
    fn an_evicted_pod_does_not_fail_its_successor() {
        assert!(!verdict(json!({"phase": "Failed", "reason": "Evicted"}), 0).0);
    }

    #[test]
    fn an_ipv6_address_gets_its_brackets() {
        let ready = pod(json!({"podIP": "::1", "conditions": [{"type": "Ready", "status": "True"}]}));
        assert_eq!(observe(&[ready], None, 0, 1).addresses, ["[::1]:8000"]);
    }
}
