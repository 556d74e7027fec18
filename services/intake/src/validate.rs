//! Whether a model can be served, from its config, tokenizer and tensor headers. No weights are read.

use gauntlet_chat::{Settings, conversations};
use gauntlet_checkpoint::{Architecture, Checkpoint};
use gauntlet_prompt::{ModelInput, PairTokenizer, Tokenizer};
use gauntlet_proto::v1::{ChatSettings, ModelInfo};
use gauntlet_quant::Profile;
use gauntlet_source::{Inspected, Source};

use crate::StageError;

pub struct Report {
    pub info: ModelInfo,
    pub warnings: Vec<String>,
    /// Absent for a reward model.
    pub chat: Option<ChatReport>,
}

pub struct ChatReport {
    pub settings: Settings,
    /// The model's input for one of the built-in conversations.
    pub sample: ModelInput,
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
        architecture: architecture.name().into(),
        parameters: checkpoint.parameters(),
        size_bytes: checkpoint.size_bytes(),
        context_tokens: architecture.context() as u32,
        has_chat_template: false,
    };
    let examine = move || match checkpoint.architecture() {
        Architecture::Llama(_) => chat_model(&checkpoint, info, &settings),
        Architecture::Bert(config) => {
            fits_vocabulary(PairTokenizer::load(checkpoint.folder(), config.context)?.size(), &checkpoint)?;
            Ok(Report { info, warnings: Vec::new(), chat: None })
        }
    };
    tokio::task::spawn_blocking(examine).await?
}

pub async fn check_reward_model(model: &str, profile: Profile) -> Result<ModelInfo, StageError> {
    match check(model, None, profile, ChatSettings::default()).await? {
        Report { chat: None, info, .. } => Ok(info),
        Report { .. } => Err(StageError::Submission("it is a chat model, not a cross-encoder".into())),
    }
}

fn chat_model(checkpoint: &Checkpoint, mut info: ModelInfo, given: &ChatSettings) -> Result<Report, StageError> {
    let tokenizer = Tokenizer::load(checkpoint.folder())?;
    fits_vocabulary(tokenizer.size(), checkpoint)?;
    info.has_chat_template = tokenizer.has_chat_template();
    let settings = Settings::resolve(given, info.has_chat_template)?;
    let (input, output, context) = (settings.max_input_tokens, settings.max_output_tokens, info.context_tokens);
    if input + output > context as usize {
        return Err(StageError::Submission(format!(
            "max_input_tokens: {input}, with max_output_tokens {output}, exceeds the model's context of {context}"
        )));
    }
    let conversation = conversations::from_request(conversations::built_in().swap_remove(1))?;
    let sample = settings.style.render(&tokenizer, &conversation, input)?;

    let mut warnings = settings.warnings();
    if given.formatter.is_none() && !info.has_chat_template {
        warnings
            .push("the model has no chat template and no formatter was given, so the default formatter is used".into());
    }
    Ok(Report { info, warnings, chat: Some(ChatReport { settings, sample }) })
}

fn fits_vocabulary(tokens: usize, checkpoint: &Checkpoint) -> Result<(), StageError> {
    let vocabulary = checkpoint.architecture().vocabulary();
    if tokens <= vocabulary {
        return Ok(());
    }
    Err(StageError::Submission(format!(
        "tokenizer.json has {tokens} tokens, and config.json a vocab_size of only {vocabulary}"
    )))
}
