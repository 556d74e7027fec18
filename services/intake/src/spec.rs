//! What can be checked and filled in without looking at the model.

use gauntlet_chat::{DEFAULT_REWARD_MODEL, Invalid, Settings, in_range, latency_budget};
use gauntlet_compress::Options;
use gauntlet_proto::v1::{ChatSettings, SubmissionSpec};
use gauntlet_quant::Profile;
use gauntlet_source::Source;

const MAX_NAME_BYTES: usize = 64;
const MAX_TEXT_BYTES: usize = 4096;

pub fn chat_settings(spec: &SubmissionSpec) -> ChatSettings {
    ChatSettings { generation_params: spec.generation_params.clone(), formatter: spec.formatter.clone() }
}

/// A reward model is small, so less than int8 would save little. It stays unquantized only beside such a model.
pub fn reward_profile(spec: &SubmissionSpec) -> Option<Profile> {
    spec.quantization.parse().ok().filter(|&profile| profile == Profile::None)
}

pub fn one_line(field: &str, text: &str) -> Result<(), Invalid> {
    in_range(&format!("{field}: its bytes"), text.len(), 0..=MAX_TEXT_BYTES)?;
    if text.contains(char::is_control) {
        Err(Invalid(format!("{field}: must not hold control characters")))
    } else {
        Ok(())
    }
}

pub fn complete(mut spec: SubmissionSpec) -> Result<SubmissionSpec, Invalid> {
    if spec.model.is_empty() {
        return Err(Invalid("model: must name a Hugging Face repo or a folder".into()));
    }
    for (field, text) in [
        ("model", &spec.model),
        ("reward_model", &spec.reward_model),
        ("display_name", &spec.display_name),
        ("developer", &spec.developer),
        ("model_group", &spec.model_group),
    ] {
        one_line(field, text)?;
    }
    if spec.name.len() > MAX_NAME_BYTES || !spec.name.chars().all(is_name_letter) || spec.name.starts_with('-') {
        return Err(Invalid(format!(
            "name: must be up to {MAX_NAME_BYTES} letters, digits, dots, underscores and inner dashes"
        )));
    }
    Settings::resolve(&chat_settings(&spec), true)?;
    let settings = spec.quantization_settings.get_or_insert_default();
    one_line("reference_model", &settings.reference_model)?;
    settings.reference_model = Source::canonical(&settings.reference_model);
    // An absent profile is left for the validate stage, since a model that is already quantized keeps its own.
    let profile = Options::resolve(&spec.quantization, settings, ChatSettings::default())?.profile;
    spec.quantization = profile.map(|profile| profile.to_string()).unwrap_or_default();
    spec.latency_budget_seconds = Some(latency_budget("latency_budget_seconds", spec.latency_budget_seconds)?);

    // A model that cannot be found is left for the validate stage to report, with a record.
    let family = match Source::parse(&spec.model) {
        Ok(Source::Hub { repo, .. }) => repo,
        _ => Source::canonical(&spec.model),
    };
    let title = family.rsplit('/').find(|part| !part.is_empty()).unwrap_or_default();
    for (field, default) in [
        (&mut spec.name, default_name(title).as_str()),
        (&mut spec.display_name, title),
        (&mut spec.developer, "anonymous"),
        (&mut spec.model_group, &family),
        (&mut spec.reward_model, DEFAULT_REWARD_MODEL),
    ] {
        if field.is_empty() {
            default.clone_into(field);
        }
    }
    (spec.model, spec.reward_model) = (Source::canonical(&spec.model), Source::canonical(&spec.reward_model));
    Ok(spec)
}

fn is_name_letter(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "._-".contains(letter)
}

fn default_name(title: &str) -> String {
    let letters = title.chars().map(|letter| if is_name_letter(letter) { letter.to_ascii_lowercase() } else { '-' });
    let name: String = letters.take(MAX_NAME_BYTES).collect();
    Some(name.trim_matches(['-', '.'])).filter(|name| !name.is_empty()).unwrap_or("model").to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(model: &str) -> SubmissionSpec {
        SubmissionSpec { model: model.into(), ..SubmissionSpec::default() }
    }

    #[test]
    fn names_come_from_the_model() {
        let done = complete(spec("Org/My-Model@v2")).unwrap();
        assert_eq!([done.name, done.display_name, done.model_group], ["my-model", "My-Model", "Org/My-Model"]);
        assert_eq!(complete(spec("/no/such/run 7 (best)/")).unwrap().name, "run-7--best");
        assert_eq!(complete(spec("/no/such/模型")).unwrap().name, "model");
    }

    #[test]
    fn a_bad_field_is_named() {
        for (field, bad) in [
            ("model", spec("")),
            ("name", SubmissionSpec { name: "../up".into(), ..spec("a/b") }),
            ("developer", SubmissionSpec { developer: "\u{1b}[2J".into(), ..spec("a/b") }),
            ("quantization", SubmissionSpec { quantization: "int3".into(), ..spec("a/b") }),
            ("latency_budget_seconds", SubmissionSpec { latency_budget_seconds: Some(0.0), ..spec("a/b") }),
        ] {
            assert!(complete(bad).unwrap_err().0.starts_with(&format!("{field}: ")));
        }
    }
}
