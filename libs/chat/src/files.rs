//! Messages from files that people write: JSON, YAML or TOML.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::{Value, json};

use crate::Invalid;

const MAX_FILE_BYTES: u64 = 1 << 30;

/// Reads one message, in the format that the file's extension names; JSON if it names none.
pub fn read<M: prost::Name + Default>(path: &Path) -> Result<M, Invalid> {
    let text = read_text(path)?;
    let extension = path.extension().map(|extension| extension.to_string_lossy().to_lowercase());
    let value = match extension.as_deref() {
        Some("toml") => toml::from_str(&text).map_err(|error| {
            let line = error.span().map_or(1, |span| 1 + text[..span.start].matches('\n').count());
            format!("{} at line {line}", error.message())
        }),
        Some("yaml" | "yml") => serde_norway::from_str(&text).map_err(|error| error.to_string()),
        _ => serde_json::from_str(&text).map_err(|error| format!("not valid JSON: {error}")),
    };
    value.and_then(from_value).map_err(|problem| Invalid(format!("{}: {problem}", path.display())))
}

/// As the API's JSON, but `stopping_words` may be the plain list, or the one word, that people write.
pub fn from_value<M: prost::Name + Default>(mut value: Value) -> Result<M, String> {
    if let Some(words) = value.pointer_mut("/generation_params/stopping_words") {
        *words = match words.take() {
            list @ Value::Array(_) => json!({"words": list}),
            word @ Value::String(_) => json!({"words": [word]}),
            other => other,
        };
    }
    gauntlet_proto::json::from_value(&value)
}

/// Whether two names differ only in case and spacing.
pub fn is_same_name(a: &str, b: &str) -> bool {
    let letters = |name| str::bytes(name).filter(|byte| !b"_- ".contains(byte)).map(|byte| byte.to_ascii_lowercase());
    letters(a).eq(letters(b))
}

pub fn read_text(path: &Path) -> Result<String, Invalid> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
    match read {
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
            Err(Invalid(format!("{}: {error}: save it as UTF-8 text, uncompressed", path.display())))
        }
        Err(error) => Err(Invalid(format!("{}: {error}", path.display()))),
        Ok(size) if size as u64 > MAX_FILE_BYTES => Err(Invalid(format!("{}: larger than 1 GiB", path.display()))),
        Ok(_) => {
            text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
            Ok(text)
        }
    }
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
    fn a_misspelt_field_is_named() {
        let Invalid(message) = read_as("a.toml", "[generation_params]\ntemprature = 1").unwrap_err();
        assert!(message.contains("a.toml: generation_params.temprature: unknown field"), "{message}");
    }
}
