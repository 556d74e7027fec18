//! Whether an engine serves a model at all, and if not, why.

use gauntlet_openai::says_out_of_memory;
use gauntlet_proto::v1::{FailureKind, Probe, ProbeOutcome};

use crate::target::{Failure, Reply};

/// `other_models` holds the models that the server lists, if `model` is not among them.
pub fn from_reply(model: &str, other_models: Option<String>, result: Result<Reply, Failure>) -> Probe {
    use FailureKind::{OutOfMemory, Overloaded, Timeout, Unreachable};
    let (outcome, cause, seen) = match result {
        Ok(_) if other_models.is_some() => {
            let cause = format!("it answered, but the models that it lists are: {}", other_models.unwrap_or_default());
            (ProbeOutcome::Inconclusive, cause, "a reply".into())
        }
        Ok(reply) if reply.text_times.is_none() && reply.decisions.is_empty() => {
            (ProbeOutcome::Inconclusive, "its reply had no text".into(), "an empty reply".into())
        }
        Ok(reply) if reply.decisions.is_empty() => {
            (ProbeOutcome::Supported, String::new(), format!("the reply {:?}", format!("{:.200}", reply.text())))
        }
        Ok(_) => (ProbeOutcome::Supported, String::new(), "a decision".into()),
        Err(failure) => {
            let is_not_the_model = matches!(failure.kind, Unreachable | Timeout | Overloaded | OutOfMemory);
            let outcome = match is_not_the_model || failure.is_misaddressed() {
                true => ProbeOutcome::Inconclusive,
                false => ProbeOutcome::Unsupported,
            };
            (outcome, format!("{}: {}", failure.kind, failure.message), format!("a failure: {}", failure.message))
        }
    };
    let asked = if model.is_empty() { String::new() } else { format!(" for {model:?}") };
    Probe { outcome: outcome.into(), cause, log: vec![format!("probe: a request{asked} got {seen}")] }
}

/// Explains from its log why an engine exited, or kept failing to start.
pub fn from_log(log: Vec<String>, ending: &str) -> Probe {
    let cause = root_cause(&log).unwrap_or(ending).trim().to_owned();
    let is_port_taken = ["address already in use", "couldn't bind"].iter().any(|it| cause.to_lowercase().contains(it));
    let outcome = match says_out_of_memory(&cause) || is_port_taken || ending.contains("SIGKILL") {
        true => ProbeOutcome::Inconclusive,
        false => ProbeOutcome::Unsupported,
    };
    Probe { outcome: outcome.into(), cause, log: [log, vec![format!("probe: {ending}")]].concat() }
}

/// Engines log the cause first, and then each layer that it passed through.
fn root_cause(log: &[String]) -> Option<&str> {
    let has = |line: &str, words: &[&str]| words.iter().any(|word| line.to_lowercase().contains(word));
    // The source lines that a Python traceback quotes also mention errors, so they are skipped.
    let is_error = |line: &&String| {
        has(line, &["error", "exception", "fatal", "panicked"])
            && !has(line, &["raise ", "file \"", "traceback", "warn"])
    };
    let is_specific = |line: &&String| {
        says_out_of_memory(line)
            || has(line, &["support", "unknown", "unrecognized", "not implemented", "architecture"])
    };
    let errors = || log.iter().filter(is_error);
    errors().find(is_specific).or(errors().next()).or(log.last()).map(String::as_str)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_the_first_error_that_says_something() {
        let log = |text: &str| from_log(text.lines().map(str::to_owned).collect(), "it ended");
        let python =
            log("WARNING: an error may follow\nTraceback (most recent call last):\n  File \"errors.py\"\n    \
             raise ValueError(\nValueError: the architecture Moth is not supported\nRuntimeError: the core failed");
        assert_eq!(python.cause, "ValueError: the architecture Moth is not supported");
        assert_eq!((python.outcome(), python.log.len()), (ProbeOutcome::Unsupported, 7));
        assert_eq!(log("loading\nerror: CUDA out of memory").outcome(), ProbeOutcome::Inconclusive);
        assert_eq!(log("").cause, "it ended");
    }
}
