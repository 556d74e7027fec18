//! Whether a model can be served, from its config, tokenizer and tensor headers. No weights are read.

use std::path::Path;

use gauntlet_checkpoint::quantization::Profile;
use gauntlet_checkpoint::{Architecture, Checkpoint};
use gauntlet_hub::{Found, Inspected, InspectedForeign, Source};
use gauntlet_proto::v1::{ChatRequest, ChatSettings, ModelInfo, Submission, SubmissionSpec};
use gauntlet_requests::Settings;
use gauntlet_requests::engine::EngineKind;
use gauntlet_text::{DecisionPrompt, PassageTokenizer, Style, Tokenizer};

use crate::{StageError, spec, template_trial};

pub struct Report {
    pub info: ModelInfo,
    pub warnings: Vec<String>,
    /// Absent for a chat model that only another engine reads.
    pub architecture: Option<Architecture>,
    /// What its weights are stored as.
    pub stored: Profile,
    /// The profile that was asked for, or else its default.
    pub profile: Profile,
    /// Absent for a reward model, a classifier or a decision model.
    pub chat: Option<ChatReport>,
}

/// Says why a model that has no [`ChatReport`] cannot be submitted.
pub(crate) fn why_it_cannot_chat(architecture: Option<&Architecture>) -> &'static str {
    match architecture.is_some_and(Architecture::is_decision_model) {
        true => "it is a decision model, not a chat model: `gauntlet serve` runs it, for Decide and /v1/systemone",
        false => "it is a reward model or classifier, not a chat model",
    }
}

pub struct ChatReport {
    pub settings: Settings,
    /// The model's input for a conversation.
    pub sample: String,
    pub sample_tokens: u32,
}

/// Checks a submission's own model. `pinned` is a revision that an earlier check found.
pub async fn check(spec: &SubmissionSpec, pinned: Option<&str>) -> Result<Report, StageError> {
    check_on(spec, pinned, None).await
}

/// The sample is of `chat`, or else of a built-in conversation.
pub(crate) async fn check_on(
    spec: &SubmissionSpec,
    pinned: Option<&str>,
    chat: Option<ChatRequest>,
) -> Result<Report, StageError> {
    let (is_external, mut profile) = (
        EngineKind::of(spec).is_external(),
        Profile::parse_optional(&spec.quantization).map_err(StageError::submission)?,
    );
    let found = match spec::sources(spec)?.find_any(pinned, None, is_external).await? {
        Found::Known(found) => *found,
        Found::Foreign(found) => return examine_foreign(found, profile, spec::chat_settings(spec), chat).await,
    };
    // Another engine may have no kernel for a profile, so a model is quantized for it only on request.
    if is_external {
        profile.get_or_insert(Profile::stored_in(&found.checkpoint));
    }
    let reference = spec.quantization_settings.as_ref().map_or("", |settings| &settings.reference_model);
    if !reference.is_empty() {
        let inspect = async { Source::parse(reference)?.inspect(None).await };
        let reference = inspect.await.map_err(|error| StageError::from(error).of("reference model", reference))?;
        gauntlet_quantize::check_reference(&found.checkpoint, &reference.checkpoint)?;
    }
    let unmeasured =
        reference.is_empty() && found.checkpoint.listing().manifest.as_ref().is_none_or(|it| it.report.is_none());
    let mut report = examine(found, profile, spec::chat_settings(spec), chat).await?;
    if unmeasured && report.stored != Profile::None {
        report
            .warnings
            .push("it is already quantized, so the gate cannot tell what it lost without a reference_model".into());
    }
    Ok(report)
}

/// `settings` and `chat` apply only to a chat model.
async fn examine(
    found: Inspected,
    profile: Option<Profile>,
    settings: ChatSettings,
    chat: Option<ChatRequest>,
) -> Result<Report, StageError> {
    let Inspected { revision, checkpoint, base, tokenizer, warnings } = found;
    let (stored, profile) =
        (Profile::stored_in(&checkpoint), Profile::resolve(profile, &checkpoint).map_err(StageError::submission)?);
    let architecture = checkpoint.architecture();
    architecture.check_servable().map_err(StageError::submission)?;
    let info = ModelInfo {
        revision,
        architecture: architecture.name.clone(),
        parameters: checkpoint.parameters(),
        size_bytes: checkpoint.size_bytes(),
        context_tokens: architecture.context as u32,
        has_chat_template: false,
        base: base.unwrap_or_default(),
        tokenizer: tokenizer.unwrap_or_default(),
    };
    let mut report = Report { info, warnings, architecture: Some(architecture.clone()), stored, profile, chat: None };
    let read_tokenizer = move || {
        match checkpoint.architecture().classes {
            None => {
                let files = (checkpoint.folder(), checkpoint.architecture().vocabulary());
                report.chat = Some(chat_model(files, &mut report.info, &mut report.warnings, settings, chat)?)
            }
            Some(_) if checkpoint.decision_head().is_some() => {
                drop(DecisionPrompt::of(&checkpoint).map_err(StageError::submission)?)
            }
            Some(_) => classifier(&checkpoint)?,
        }
        Ok(report)
    };
    tokio::task::spawn_blocking(read_tokenizer).await.map_err(panicked)?
}

/// Only the other engine can tell whether it knows the architecture, so that shows when the replica starts.
async fn examine_foreign(
    found: InspectedForeign,
    profile: Option<Profile>,
    settings: ChatSettings,
    chat: Option<ChatRequest>,
) -> Result<Report, StageError> {
    gauntlet_quantize::check_foreign_profile(&found.model, profile)?;
    let (mut warnings, InspectedForeign { revision, model }) = (vec![found.warning()], found);
    let mut info = ModelInfo {
        revision,
        architecture: model.name,
        parameters: model.parameters,
        size_bytes: model.size_bytes,
        context_tokens: model.context.try_into().unwrap_or(u32::MAX),
        ..ModelInfo::default()
    };
    let read_tokenizer = move || {
        let chat = Some(chat_model((&model.folder, model.vocabulary), &mut info, &mut warnings, settings, chat)?);
        Ok(Report { info, warnings, architecture: None, stored: Profile::None, profile: Profile::None, chat })
    };
    tokio::task::spawn_blocking(read_tokenizer).await.map_err(panicked)?
}

/// A library that panics on a file would do so again, so the panic is the submission's fault.
pub(crate) fn panicked(error: tokio::task::JoinError) -> StageError {
    StageError::Submission(format!("its tokenizer cannot be read: {error}"))
}

pub async fn check_reward_model(model: &str, profile: Option<Profile>) -> Result<ModelInfo, StageError> {
    check_reward_source(Source::parse(model)?, profile).await
}

pub(crate) async fn check_reward_source(source: Source, profile: Option<Profile>) -> Result<ModelInfo, StageError> {
    let found = source.inspect(None).await?;
    let Report { info, architecture, .. } = examine(found, profile, ChatSettings::default(), None).await?;
    architecture.iter().try_for_each(Architecture::check_gives_reward).map_err(StageError::submission)?;
    Ok(info)
}

pub(crate) fn check_size(submission: &Submission, limit_mib: u32) -> Result<(), StageError> {
    for (field, info) in [("model", &submission.model_info), ("reward_model", &submission.reward_model_info)] {
        let mib = info.as_ref().map_or(0, |info| info.size_bytes.div_ceil(1 << 20));
        if mib > limit_mib.into() {
            return Err(StageError::Submission(format!(
                "{field}: its weights are {mib} MiB, and this platform's --max-model-mib is {limit_mib}"
            )));
        }
    }
    Ok(())
}

fn classifier(checkpoint: &Checkpoint) -> Result<(), StageError> {
    let architecture = checkpoint.architecture();
    fits_vocabulary(
        PassageTokenizer::of(checkpoint).map_err(StageError::submission)?.size(),
        architecture.vocabulary(),
    )?;
    if architecture.is_causal() && checkpoint.trained_head().is_none() {
        template_trial::as_reward_model(checkpoint.folder(), architecture.context)?;
    }
    Ok(())
}

fn chat_model(
    (folder, vocabulary): (&Path, usize),
    info: &mut ModelInfo,
    warnings: &mut Vec<String>,
    mut given: ChatSettings,
    chat: Option<ChatRequest>,
) -> Result<ChatReport, StageError> {
    let tokenizer = Tokenizer::load(folder).map_err(StageError::submission)?;
    fits_vocabulary(tokenizer.size(), vocabulary)?;
    info.has_chat_template = tokenizer.has_chat_template();
    gauntlet_requests::context::check_limits(&given, info.context_tokens as usize)?;
    let lowered = gauntlet_requests::fit_default_input(&mut given, info.context_tokens as usize);
    let mut settings = Settings::resolve(&given, info.has_chat_template)?;
    let (input, context) = (settings.max_input_tokens, info.context_tokens);
    // A caller's own conversation may well be cut.
    let is_built_in = chat.is_none();
    let (chat, limits) = (chat.unwrap_or_else(template_trial::sample_conversation), [input, settings.truncation_step]);
    let chat = ChatRequest { generation_params: given.generation_params.clone(), ..chat };
    let sample = match &settings.style {
        Style::ChatTemplate => template_trial::as_chat_model(folder, &chat, limits)?,
        formatter => template_trial::render(formatter, &tokenizer, chat.clone(), limits)?,
    };

    warnings.extend_from_slice(tokenizer.warnings());
    warnings.extend(sample.warnings);
    warnings.extend(settings.warnings());
    // With a budget in its spec, its replicas set memory aside for the thoughts.
    if gauntlet_text::opens_thought(&sample.model_input) {
        settings.thinking_token_budget.get_or_insert(gauntlet_requests::DEFAULT_THINKING_TOKENS);
    }
    if input + settings.reserved_output_tokens() > context as usize {
        let room = (context as usize).saturating_sub(input + settings.max_output_tokens);
        warnings.push(format!("after a full-length input, the model's context leaves only {room} tokens for thoughts"));
    }
    if let tokens @ [first, ..] = tokenizer.unembedded() {
        let others = if tokens.len() > 1 { format!(" and {} more", tokens.len() - 1) } else { String::new() };
        warnings
            .push(format!("the model has no embedding for its tokenizer's {first}{others}, which it reads as text"));
    }
    warnings.extend(
        lowered.map(|input| format!("the model's context is {context} tokens, so max_input_tokens is {input}")),
    );
    let last_word = chat.chat_history.last().and_then(|turn| turn.message.split(' ').next_back()).unwrap_or_default();
    // Near the limit, it may be we who cut the message.
    let is_whole = is_built_in && sample.input_tokens as usize * 2 <= input;
    if is_whole && settings.style == Style::ChatTemplate && !sample.model_input.contains(last_word) {
        warnings.push("the model's chat template left out the last message of a sample conversation".into());
    }
    if given.formatter.is_none() && !info.has_chat_template {
        warnings
            .push("the model has no chat template and no formatter was given, so the default formatter is used".into());
    }
    Ok(ChatReport { settings, sample: sample.model_input, sample_tokens: sample.input_tokens })
}

fn fits_vocabulary(tokens: usize, vocabulary: usize) -> Result<(), StageError> {
    if tokens <= vocabulary {
        return Ok(());
    }
    Err(StageError::Submission(format!(
        "its tokenizer has {tokens} tokens, and config.json a vocab_size of only {vocabulary}"
    )))
}
