//! What can be checked and filled in without looking at the model.

use gauntlet_checkpoint::quantization::Profile;
use gauntlet_hub::{DEFAULT_REWARD_MODEL, Source, Sources, own_revision};
use gauntlet_proto::v1::{ChatSettings, Endpoint, Submission, SubmissionSpec};
use gauntlet_quantize::Options;
use gauntlet_requests::engine::EngineKind;
use gauntlet_requests::{Invalid, Problems, Settings, endpoint, in_range, latency_budget, one_line};
use prost::Message;

pub const MAX_NAME_BYTES: usize = 64;
const MAX_REPLICAS: u32 = 64;
const MAX_RESET_FIELDS: usize = 64;

pub fn chat_settings(spec: &SubmissionSpec) -> ChatSettings {
    ChatSettings { generation_params: spec.generation_params.clone(), formatter: spec.formatter.clone() }
}

pub fn sources(spec: &SubmissionSpec) -> Result<Sources, gauntlet_hub::Error> {
    Sources::parse(&spec.model, &spec.base, &spec.tokenizer)
}

/// A reward model is small, so a profile below int8 would save little. It stays unquantized only if its chat model does.
pub fn reward_profile(spec: &SubmissionSpec) -> Option<Profile> {
    spec.quantization.parse().ok().filter(|&profile| profile == Profile::None)
}

pub fn complete(mut spec: SubmissionSpec) -> Result<SubmissionSpec, Invalid> {
    let mut problems = Problems::default();
    if spec.model.is_empty() {
        problems.add("model: must name a Hugging Face repo or a folder");
    }
    for (field, text) in [
        ("model", &spec.model),
        ("base", &spec.base),
        ("tokenizer", &spec.tokenizer),
        ("reward_model", &spec.reward_model),
        ("display_name", &spec.display_name),
        ("developer", &spec.developer),
        ("model_group", &spec.model_group),
    ] {
        problems.keep(one_line(field, text));
    }
    if spec.name.len() > MAX_NAME_BYTES || !spec.name.chars().all(is_name_letter) || spec.name.starts_with('-') {
        problems
            .add(format!("name: must be up to {MAX_NAME_BYTES} letters, digits, dots, underscores and inner dashes"));
    }
    problems.keep(in_range("max_replicas", spec.max_replicas.unwrap_or(1), 1..=MAX_REPLICAS));
    problems.keep(Settings::resolve(&chat_settings(&spec), true));
    spec.latency_budget_seconds = problems.keep(latency_budget("latency_budget_seconds", spec.latency_budget_seconds));

    let family = problems.or_default(match &spec.endpoint {
        Some(endpoint) => check_endpoint(endpoint, &spec).map(|()| spec.model.clone()),
        None => complete_weights(&mut spec),
    });
    problems.finish()?;
    let title = title_of(&family);
    for (field, default) in [
        (&mut spec.name, default_name(title).as_str()),
        (&mut spec.display_name, title),
        (&mut spec.developer, "anonymous"),
        (&mut spec.model_group, &family),
    ] {
        if field.is_empty() {
            default.clone_into(field);
        }
    }
    Ok(spec)
}

/// Returns the model without its revision.
fn complete_weights(spec: &mut SubmissionSpec) -> Result<String, Invalid> {
    let engine: EngineKind = spec.engine.parse()?;
    engine.check_gpus(spec.gpus.unwrap_or(1))?;
    spec.engine = engine.to_string();
    let settings = spec.quantization_settings.get_or_insert_default();
    one_line("reference_model", &settings.reference_model)?;
    settings.reference_model = Source::canonical(&settings.reference_model);
    // An absent profile is left for the validate stage, since a model that is already quantized keeps its own.
    let profile = Options::resolve(&spec.quantization, settings, ChatSettings::default())?.profile;
    spec.quantization = profile.map(|profile| profile.to_string()).unwrap_or_default();
    let reward_model = if spec.reward_model.is_empty() { DEFAULT_REWARD_MODEL } else { &spec.reward_model };
    (spec.model, spec.reward_model) = (Source::canonical(&spec.model), Source::canonical(reward_model));
    (spec.base, spec.tokenizer) = (Source::canonical(&spec.base), Source::canonical(&spec.tokenizer));
    // A model that cannot be found is left for the validate stage to report, with a record.
    Ok(match Source::parse(&spec.model) {
        Ok(Source::Hub { repo, .. }) => repo,
        _ => spec.model.clone(),
    })
}

fn check_endpoint(endpoint: &Endpoint, spec: &SubmissionSpec) -> Result<(), Invalid> {
    endpoint::Address::of(endpoint)?;
    endpoint::check_settings(&chat_settings(spec))?;
    let unused = [
        ("base", !spec.base.is_empty()),
        ("tokenizer", !spec.tokenizer.is_empty()),
        ("merge_adapter", spec.merge_adapter()),
        ("engine", !spec.engine.is_empty()),
        ("gpus", spec.gpus.is_some()),
        ("reward_model", !spec.reward_model.is_empty()),
        ("quantization", !spec.quantization.is_empty()),
        ("quantization_settings", spec.quantization_settings.as_ref().is_some_and(|it| *it != Default::default())),
    ];
    let given = unused.into_iter().find(|(_, given)| *given);
    given.map_or(Ok(()), |(field, _)| Err(Invalid(format!("{field}: an endpoint takes none"))))
}

/// Takes these fields out of a submission's spec, so that its next version has their defaults.
pub fn reset(mut earlier: Submission, paths: &[String]) -> Result<Submission, Invalid> {
    in_range("reset_fields: number of fields", paths.len(), 0..=MAX_RESET_FIELDS)?;
    // The next version would otherwise be pinned to the base that was named.
    if let Some(info) = earlier.model_info.as_mut().filter(|_| paths.iter().any(|path| path == "base")) {
        info.base.clear();
    }
    let spec = earlier.spec.get_or_insert_default();
    // The layers' format belongs to the profile that it was chosen for.
    if paths.iter().any(|path| path == "quantization")
        && let Some(settings) = &mut spec.quantization_settings
        && spec.quantization != Profile::Int8.to_string()
    {
        (settings.layer_bits, settings.group_size) = (None, None);
    }
    match paths.iter().find(|path| !gauntlet_proto::fields::clear(spec, path)) {
        Some(path) => Err(Invalid(format!("reset_fields: a submission's spec has no field \"{path:.100}\""))),
        None => Ok(earlier),
    }
}

/// The spec of a submission's next version.
pub fn changed(earlier: Submission, changes: &SubmissionSpec) -> SubmissionSpec {
    let mut spec = earlier.spec.unwrap_or_default();
    if let Some(info) = &earlier.model_info {
        forget_default_input(&mut spec, info.context_tokens as usize);
    }
    if let Some(info) = earlier.model_info.filter(|_| changes.model.is_empty()) {
        if let Ok(Source::Hub { repo, .. }) = Source::parse(&spec.model) {
            spec.model = format!("{repo}@{}", own_revision(&info.revision));
        }
        if !info.base.is_empty() {
            spec.base = info.base;
        }
        if !spec.tokenizer.is_empty() {
            spec.tokenizer = info.tokenizer;
        }
    }
    if !changes.model.is_empty() {
        forget_model_unless(&mut spec, &changes.model);
    }
    // Merging appends to lists, and the default stopping words depend on whether there is a formatter.
    let new_words = changes.generation_params.as_ref().is_some_and(|params| params.stopping_words.is_some());
    let first_formatter = changes.formatter.is_some() && spec.formatter.is_none();
    if let Some(params) = &mut spec.generation_params {
        params.stopping_words.take_if(|old| new_words || (first_formatter && old.words.is_empty()));
    }
    if let Some(settings) = &mut spec.quantization_settings {
        if changes.quantization_settings.as_ref().is_some_and(|new| !new.conversations.is_empty()) {
            settings.conversations.clear();
        }
        if !changes.quantization.is_empty() && !changes.quantization.eq_ignore_ascii_case(&spec.quantization) {
            (settings.layer_bits, settings.group_size) = (None, None);
        }
    }
    spec.merge(changes.encode_to_vec().as_slice()).expect("it was just encoded");
    spec
}

/// Clears `max_input_tokens` if it is the default, which depends on the context and the output and so may change.
fn forget_default_input(spec: &mut SubmissionSpec, context: usize) {
    let mut unlimited = chat_settings(spec);
    unlimited.generation_params.get_or_insert_default().max_input_tokens = None;
    gauntlet_requests::fit_default_input(&mut unlimited, context);
    if let (Some(params), Ok(default)) = (&mut spec.generation_params, Settings::resolve(&unlimited, true)) {
        params.max_input_tokens.take_if(|tokens| *tokens as usize == default.max_input_tokens);
    }
}

/// Clears what came from the spec's model or describes it, unless `next` is only another revision of that model.
fn forget_model_unless(spec: &mut SubmissionSpec, next: &str) {
    let family_of = |model: &str| match Source::parse(model) {
        _ if spec.endpoint.is_some() => model.to_owned(),
        Ok(Source::Hub { repo, .. }) => repo,
        _ => Source::canonical(model),
    };
    let (family, next) = (family_of(&spec.model), family_of(next));
    if family == next {
        return;
    }
    for (field, default) in [(&mut spec.display_name, title_of(&family)), (&mut spec.model_group, &family)] {
        if field == default {
            field.clear();
        }
    }
    (spec.base, spec.tokenizer) = Default::default();
    spec.quantization_settings.iter_mut().for_each(|settings| settings.reference_model.clear());
}

fn title_of(family: &str) -> &str {
    family.rsplit('/').find(|part| !part.is_empty()).unwrap_or_default()
}

pub fn is_name_letter(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "._-".contains(letter)
}

pub(crate) fn default_name(title: &str) -> String {
    let letters = title.chars().map(|letter| if is_name_letter(letter) { letter.to_ascii_lowercase() } else { '-' });
    let name: String = letters.take(MAX_NAME_BYTES).collect();
    Some(name.trim_matches(['-', '.'])).filter(|name| !name.is_empty()).unwrap_or("model").to_owned()
}

#[cfg(test)]
mod tests {
    use gauntlet_proto::v1::{GenerationParams, ModelInfo, StoppingWords};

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
    fn the_next_version_keeps_its_commit_and_all_that_is_not_changed() {
        let params = |temperature, top_k, words: &[&str]| {
            let stopping_words = Some(StoppingWords { words: words.iter().map(|&word| word.into()).collect() });
            Some(GenerationParams { temperature, top_k, stopping_words, ..GenerationParams::default() })
        };
        let earlier = Submission {
            spec: Some(SubmissionSpec { generation_params: params(Some(0.7), Some(9), &["a"]), ..spec("org/m") }),
            model_info: Some(ModelInfo { revision: "c0ffee".into(), ..ModelInfo::default() }),
            ..Submission::default()
        };
        let changes = SubmissionSpec { generation_params: params(Some(0.0), None, &["b"]), ..spec("") };
        let expected = SubmissionSpec { generation_params: params(Some(0.0), Some(9), &["b"]), ..spec("org/m@c0ffee") };
        assert_eq!(changed(earlier.clone(), &changes), expected);
        assert_eq!(changed(earlier, &spec("org/other")).model, "org/other");
    }

    #[test]
    fn the_next_version_of_an_adapter_keeps_its_bases_commit_unless_that_is_reset() {
        let info = ModelInfo { revision: "a1+b2".into(), base: "org/base@b2".into(), ..ModelInfo::default() };
        let first = SubmissionSpec { base: "org/base".into(), ..spec("org/lora") };
        let earlier = Submission { spec: Some(first), model_info: Some(info), ..Submission::default() };
        let next = changed(earlier.clone(), &spec(""));
        assert_eq!([next.model, next.base], ["org/lora@a1", "org/base@b2"]);
        assert_eq!(changed(reset(earlier, &["base".into()]).unwrap(), &spec("")).base, "");
    }

    #[test]
    fn the_next_version_keeps_a_chosen_gate_and_input_limit_but_not_a_default_one() {
        let next = |max_input_tokens| {
            let params = GenerationParams { max_input_tokens, max_output_tokens: Some(8), ..Default::default() };
            let mut first = SubmissionSpec { generation_params: Some(params), ..spec("org/m") };
            first.quantization_settings.get_or_insert_default().max_mean_kl = Some(0.002);
            let model_info = Some(ModelInfo { context_tokens: 1024, ..ModelInfo::default() });
            let changes = SubmissionSpec { quantization: "fp8".into(), ..spec("") };
            let next = changed(Submission { spec: Some(first), model_info, ..Submission::default() }, &changes);
            (next.generation_params.unwrap().max_input_tokens, next.quantization_settings.unwrap().max_mean_kl)
        };
        assert_eq!([next(Some(1016)), next(Some(500))], [(None, Some(0.002)), (Some(500), Some(0.002))]);
    }

    #[test]
    fn names_that_came_from_the_model_follow_it_and_chosen_ones_stay() {
        let next = |first: SubmissionSpec, model: &str| {
            let earlier = Submission { spec: Some(complete(first).unwrap()), ..Submission::default() };
            let next = complete(changed(earlier, &spec(model))).unwrap();
            [next.name, next.display_name, next.model_group, next.quantization_settings.unwrap().reference_model]
        };
        let mut first = spec("org/Old@v1");
        first.quantization_settings.get_or_insert_default().reference_model = "org/whole".into();
        assert_eq!(next(first.clone(), "/no/such/New"), ["old", "New", "/no/such/New", ""]);
        assert_eq!(next(first.clone(), "org/Old@v2"), ["old", "Old", "org/Old", "org/whole"]);
        let chosen = SubmissionSpec { display_name: "Prod".into(), ..first };
        assert_eq!(next(chosen, "org/New"), ["old", "Prod", "org/New", ""]);
    }

    #[test]
    fn a_bad_field_is_named() {
        for (field, bad) in [
            ("model", spec("")),
            ("name", SubmissionSpec { name: "../up".into(), ..spec("a/b") }),
            ("developer", SubmissionSpec { developer: "\u{1b}[2J".into(), ..spec("a/b") }),
            ("quantization", SubmissionSpec { quantization: "int3".into(), ..spec("a/b") }),
            ("engine", SubmissionSpec { engine: "sh -c id".into(), ..spec("a/b") }),
            ("gpus", SubmissionSpec { gpus: Some(2), ..spec("a/b") }),
            ("gpus", SubmissionSpec { gpus: Some(0), engine: "vLLM".into(), ..spec("a/b") }),
            ("latency_budget_seconds", SubmissionSpec { latency_budget_seconds: Some(0.0), ..spec("a/b") }),
        ] {
            assert!(complete(bad).unwrap_err().0.starts_with(&format!("{field}: ")));
        }
    }
}
