//! Files that hold one message, such as a submission or a campaign: JSON, YAML or TOML.

use std::path::Path;

use gauntlet_requests::Invalid;
use serde_norway::Value;

use crate::input::{self, NOT_TEXT, invalid};

const MAX_BYTES: usize = 1 << 30;

/// Reads one message, in the format that the file's extension names; JSON if it names none.
pub fn read<M: prost::Name + Default>(path: &Path) -> Result<M, Invalid> {
    let text = read_text(path)?;
    let extension = path.extension().map(|extension| extension.to_string_lossy().to_lowercase());
    let value = match extension.as_deref() {
        Some("toml") => toml::from_str(&text).map_err(|error| toml_problem(&error, &text)).and_then(as_json),
        Some("yaml" | "yml") => serde_norway::from_str(&text).map_err(|error| error.to_string()).and_then(as_json),
        _ => serde_json::from_str(&text).map_err(|error| format!("not valid JSON: {error}")),
    };
    value.and_then(gauntlet_requests::json::from_value).map_err(|problem| invalid(path, &problem))
}

fn toml_problem(error: &toml::de::Error, text: &str) -> String {
    let line = error.span().map_or(1, |span| 1 + text[..span.start].matches('\n').count());
    format!("{} at line {line}", error.message())
}

/// JSON has no infinity and no NaN. Either would become null, and so leave its setting at the default.
fn as_json(document: Value) -> Result<serde_json::Value, String> {
    match path_to_non_finite(&document) {
        Some(path) => Err(format!("{}: must be a finite number", path.trim_start_matches('.'))),
        None => serde_json::to_value(document).map_err(|error| error.to_string()),
    }
}

fn path_to_non_finite(value: &Value) -> Option<String> {
    match value {
        Value::Number(number) => (!number.is_finite()).then(String::new),
        Value::Sequence(items) => items
            .iter()
            .zip(0..)
            .find_map(|(item, index)| path_to_non_finite(item).map(|rest| format!("[{index}]{rest}"))),
        Value::Mapping(fields) => fields.iter().find_map(|(name, field)| {
            path_to_non_finite(field).map(|rest| format!(".{}{rest}", name.as_str().unwrap_or("?")))
        }),
        _ => None,
    }
}

pub fn read_text(path: &Path) -> Result<String, Invalid> {
    let read = || {
        let mut bytes = Vec::new();
        if !input::fill(&mut input::open(path)?, &mut bytes, MAX_BYTES + 1)? {
            return Err("larger than 1 GiB".to_owned());
        }
        String::from_utf8(bytes).map_err(|_| NOT_TEXT.to_owned())
    };
    read().map_err(|problem| invalid(path, &problem))
}

#[cfg(test)]
mod tests {
    use gauntlet_proto::v1::SubmissionSpec;

    use super::*;

    fn read_as(name: &str, text: &str) -> Result<SubmissionSpec, Invalid> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), text).unwrap();
        read(&folder.path().join(name))
    }

    #[test]
    fn every_format_gives_the_same_submission() {
        let json = read_as("a.json", "\u{feff}{\"generation_params\": {\"top_k\": 0, \"stopping_words\": [\"\\n\"]}}")
            .unwrap();
        assert_eq!(json.generation_params.as_ref().unwrap().stopping_words.as_ref().unwrap().words, ["\n"]);
        assert_eq!(
            read_as("a.TOML", "[generation_params]\r\ntop_k = 0\r\nstopping_words = [\"\\n\"]\r\n").unwrap(),
            json
        );
        assert_eq!(read_as("a.yml", "generation_params:\n  top_k: 0\n  stopping_words: \"\\n\"\n").unwrap(), json);
    }

    #[test]
    fn a_number_that_is_not_finite_is_not_taken_for_an_absent_one() {
        for (name, text) in [
            ("a.toml", "[generation_params]\ntemperature = nan"),
            ("a.toml", "[generation_params]\ntemperature = inf"),
            ("a.yaml", "generation_params: {temperature: -.inf}"),
        ] {
            let Invalid(message) = read_as(name, text).unwrap_err();
            assert!(message.contains("generation_params.temperature: "), "{message}");
        }
    }

    #[test]
    fn a_misspelt_field_is_named() {
        let Invalid(message) = read_as("a.toml", "[generation_params]\ntemprature = 1").unwrap_err();
        assert!(message.contains("a.toml: generation_params.temprature: unknown field"), "{message}");
    }
}
