//! Whether an entry's API is still the baseline's.

use gauntlet_proto::v1::ApiProbe;
use serde_json::Value;

use super::client::{EngineClient, JsonResponse};

pub async fn ask(client: &EngineClient, probes: &[ApiProbe]) -> Result<Vec<JsonResponse>, String> {
    let mut answers = Vec::new();
    for probe in probes {
        answers.push(client.ask(&probe.path, probe.body.clone()).await?);
    }
    Ok(answers)
}

/// Checks that each probe's JSON pointers exist in the baseline's answer. One that does not would compare nothing.
pub fn check_pointers(probes: &[ApiProbe], baselines: &[JsonResponse]) -> Result<(), String> {
    for (index, (probe, answer)) in probes.iter().zip(baselines).enumerate() {
        if let Some(pointer) = probe.same.iter().find(|pointer| answer.body.pointer(pointer).is_none()) {
            return Err(format!("its answer to probe {} (HTTP {}) has no {pointer}", index + 1, answer.status));
        }
    }
    Ok(())
}

pub fn compare(probes: &[ApiProbe], expected: &[JsonResponse], found: &[JsonResponse]) -> Result<(), String> {
    for (index, (probe, (expected, found))) in probes.iter().zip(expected.iter().zip(found)).enumerate() {
        let status = (found.status != expected.status)
            .then(|| format!("its status is {}, not {}", found.status, expected.status));
        let shape = || {
            shape_mismatch(&expected.body, &found.body)
                .map(|pointer| format!("it lacks {pointer:.200}, or has another type there"))
        };
        let differs = |pointer: &String| {
            let [theirs, own] = [expected, found].map(|answer| answer.body.pointer(pointer).unwrap_or(&Value::Null));
            (own != theirs).then(|| format!("its {pointer} is {:.80}, not {:.80}", own.to_string(), theirs.to_string()))
        };
        let value = || probe.same.iter().find_map(differs);
        if let Some(difference) = status.or_else(shape).or_else(value) {
            return Err(format!(
                "it does not answer probe {} ({}) as the baseline does: {difference}",
                index + 1,
                probe.path
            ));
        }
    }
    Ok(())
}

/// Returns a JSON pointer to the first part of `expected` that `found` lacks, or has with another type. Only the first
/// item of an array is compared.
fn shape_mismatch(expected: &Value, found: &Value) -> Option<String> {
    let within = |name: &str, expected, found| shape_mismatch(expected, found).map(|rest| format!("/{name}{rest}"));
    match expected {
        Value::Null => None,
        _ if std::mem::discriminant(expected) != std::mem::discriminant(found) => Some(String::new()),
        Value::Object(fields) => fields.iter().find_map(|(name, value)| within(name, value, &found[name])),
        Value::Array(_) => within("0", &expected[0], &found[0]),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_answer_may_add_fields_and_change_only_the_values_that_are_not_named() {
        let probes = [ApiProbe { same: vec!["/count".into()], ..ApiProbe::default() }];
        let baseline = [JsonResponse { status: 200, body: json!({"choices": [{"text": "a"}], "count": 1}) }];
        for (status, body, expected) in [
            (200, json!({"choices": [{"text": "b"}], "count": 1, "new": 2}), ""),
            (500, Value::Null, "its status is 500, not 200"),
            (200, json!({"choices": [], "count": 1}), "it lacks /choices/0,"),
            (200, json!({"choices": [{"text": 1}], "count": 1}), "it lacks /choices/0/text,"),
            (200, json!({"choices": [{"text": "a"}], "count": 2}), "its /count is 2, not 1"),
        ] {
            let said = compare(&probes, &baseline, &[JsonResponse { status, body }]).err().unwrap_or_default();
            assert!(said.contains(expected) && said.is_empty() == expected.is_empty(), "{said}");
        }
    }
}
