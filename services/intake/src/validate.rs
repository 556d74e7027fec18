//! Whether a model can be served, from its config, tokenizer and tensor headers. No weights are read.

use gauntlet_chat::Settings;
use gauntlet_checkpoint::{Architecture, Checkpoint};
use gauntlet_prompt::{PassageTokenizer, Style, Tokenizer};
use gauntlet_proto::v1::{ChatSettings, ModelInfo};
use gauntlet_quant::Profile;
use gauntlet_source::{Inspected, Source};

use crate::{StageError, trial};

pub struct Report {
    pub info: ModelInfo,
    pub warnings: Vec<String>,
    pub architecture: Architecture,
    /// Absent for a reward model or classifier.
    pub chat: Option<ChatReport>,
}

pub struct ChatReport {
    pub settings: Settings,
    /// The model's input for one of the built-in conversations.
    pub sample: String,
}

/// `pinned` is a revision that an earlier check found. `settings` apply only to a chat model.
pub async fn check(
    model: &str,
    pinned: Option<&str>,
    profile: Profile,
    settings: ChatSettings,
) -> Result<Report, StageError> {
    let Inspected { revision, checkpoint } = Source::parse(model)?.inspect(pinned).await?;
    profile.check(&checkpoint)?;
    let architecture = checkpoint.architecture();
    let info = ModelInfo {
        revision,
        architecture: architecture.name.clone(),
        parameters: checkpoint.parameters(),
        size_bytes: checkpoint.size_bytes(),
        context_tokens: architecture.context as u32,
        has_chat_template: false,
    };
    let examine = move || match checkpoint.architecture().classes {
        None => chat_model(&checkpoint, info, settings),
        Some(_) => classifier(&checkpoint, info),
    };
    tokio::task::spawn_blocking(examine).await?
}

pub async fn check_reward_model(model: &str, profile: Profile) -> Result<ModelInfo, StageError> {
    let Report { info, architecture, .. } = check(model, None, profile, ChatSettings::default()).await?;
    architecture.check_gives_reward().map_err(|error| StageError::Submission(error.to_string()))?;
    Ok(info)
}

fn classifier(checkpoint: &Checkpoint, info: ModelInfo) -> Result<Report, StageError> {
    let architecture = checkpoint.architecture().clone();
    let tokenizer = PassageTokenizer::load(checkpoint.folder(), architecture.context, architecture.is_causal())?;
    fits_vocabulary(tokenizer.size(), checkpoint)?;
    if architecture.is_causal() {
        trial::as_reward_model(checkpoint.folder(), architecture.context)?;
    }
    Ok(Report { info, warnings: Vec::new(), architecture, chat: None })
}

fn chat_model(checkpoint: &Checkpoint, mut info: ModelInfo, mut given: ChatSettings) -> Result<Report, StageError> {
    let tokenizer = Tokenizer::load(checkpoint.folder())?;
    fits_vocabulary(tokenizer.size(), checkpoint)?;
    info.has_chat_template = tokenizer.has_chat_template();
    let lowered = gauntlet_chat::fit_default_input(&mut given, info.context_tokens as usize);
    let settings = Settings::resolve(&given, info.has_chat_template)?;
    let (input, output, context) = (settings.max_input_tokens, settings.max_output_tokens, info.context_tokens);
    if input + output > context as usize {
        return Err(StageError::Submission(format!(
            "max_input_tokens: {input}, with max_output_tokens {output}, exceeds the model's context of {context}"
        )));
    }
    let conversation = trial::sample_conversation()?;
    let sample = match &settings.style {
        Style::ChatTemplate => trial::as_chat_model(checkpoint.folder(), input)?,
        formatter => formatter.render(&tokenizer, &conversation, input, settings.overflow())?.text,
    };

    let mut warnings = settings.warnings();
    warnings.extend(
        lowered.map(|input| format!("the model's context is {context} tokens, so max_input_tokens is {input}")),
    );
    let last_word = conversation.turns.last().and_then(|turn| turn.message.split(' ').next_back()).unwrap_or_default();
    if settings.style == Style::ChatTemplate && !sample.contains(last_word) {
        warnings.push("the model's chat template left out the last message of a sample conversation".into());
    }
    if given.formatter.is_none() && !info.has_chat_template {
        warnings
            .push("the model has no chat template and no formatter was given, so the default formatter is used".into());
    }
    Ok(Report {
        info,
        warnings,
        architecture: checkpoint.architecture().clone(),
        chat: Some(ChatReport { settings, sample }),
    })
}

fn fits_vocabulary(tokens: usize, checkpoint: &Checkpoint) -> Result<(), StageError> {
    let vocabulary = checkpoint.architecture().vocabulary();
    if tokens <= vocabulary {
        return Ok(());
    }
    Err(StageError::Submission(format!(
        "its tokenizer has {tokens} tokens, and config.json a vocab_size of only {vocabulary}"
    )))
}
