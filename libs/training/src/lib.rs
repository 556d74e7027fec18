//! Fits a reward or safety head on a frozen backbone.
//!
//! A first head learns from all but the held-out prompts, and is measured on those. The final head then learns from
//! everything in the same way, so the figures slightly understate it.

mod cases;
mod choices;
mod fit;
mod labels;
mod spoiling;
mod states;

use std::path::PathBuf;

use gauntlet_checkpoint::{Checkpoint, HEAD_FORMAT_VERSION, HeadConfig, HeadInput, HeadPurpose, TrainedHead};
use gauntlet_engine::models::Pooler;
use gauntlet_engine::models::head::ScorerHead;
use gauntlet_proto::json;
use gauntlet_proto::v1::{JudgeCheck, SafetyCheck};
use gauntlet_requests::Invalid;
use gauntlet_text::Transcriber;

use self::cases::Case;
pub use self::cases::spread;
pub use self::choices::Choices;
pub use self::labels::Labels;
use self::states::{Backbone, States};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Prompt(#[from] gauntlet_text::Error),
    #[error(transparent)]
    Checkpoint(#[from] gauntlet_checkpoint::Error),
    #[error(transparent)]
    Device(#[from] gauntlet_engine::Fault),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("the backbone computes NaN or infinity")]
    NotFinite,
    #[error("nobody is waiting for it any more")]
    Abandoned,
    #[error("cannot save its progress")]
    Io(#[from] std::io::Error),
}

/// Called with the current activity, the amount done and the total.
pub type OnProgress = dyn Fn(&str, usize, usize) + Send + Sync;

pub struct Training {
    /// The backbone's name, as the head will record it.
    pub name: String,
    pub backbone: Checkpoint,
    /// The backbone, loaded to pool these `layers`.
    pub pooler: Pooler,
    pub layers: Vec<usize>,
    pub input: HeadInput,
    pub credit: String,
    /// The folder for work in progress, from which a stopped training resumes.
    pub folder: PathBuf,
    pub progress: Box<OnProgress>,
    /// Stops the training, once it returns true.
    pub is_abandoned: Box<dyn Fn() -> bool + Send>,
}

/// The most tokens that a head reads of the persona, the earlier turns, the last message and the reply.
pub const USUAL_TOKENS: [usize; 4] = [48, 48, 96, 256];
pub const REWARD_QUESTION: &str = "Is this reply relevant and helpful?";

pub fn head_input(
    [persona_tokens, history_tokens, message_tokens, reply_tokens]: [usize; 4],
    question: &str,
) -> HeadInput {
    HeadInput {
        persona_tokens,
        history_tokens,
        message_tokens,
        reply_tokens,
        closing: format!("\n\n{} Answer:", question.trim()),
    }
}

pub fn check_backbone(backbone: &Checkpoint) -> Result<(), Error> {
    match backbone.trained_head() {
        Some(_) => Err(Invalid("it is itself a trained scorer: give its backbone".into()).into()),
        None => Ok(backbone.check_is_no_decision_model()?),
    }
}

/// Chooses the layers at a half and two thirds of the depth. Earlier layers capture too little meaning, and later ones
/// specialise in the next token.
pub fn usual_layers(backbone: &Checkpoint) -> Vec<usize> {
    let depth = backbone.architecture().depth();
    let mut layers = vec![depth.div_ceil(2), (2 * depth).div_ceil(3)];
    layers.dedup();
    layers
}

impl Training {
    /// Returns the final head, and the first head's results on the held-out pairs.
    pub fn reward(mut self, choices: &Choices) -> Result<(TrainedHead, JudgeCheck), Error> {
        let (digest, states) = self.read(&choices.cases)?;
        let (head, figures) = choices.fit(&states, &self.progress);
        Ok((self.file(&head, digest, HeadPurpose::Reward, json::to_value(&figures))?, figures))
    }

    pub fn safety(mut self, labels: &Labels) -> Result<(TrainedHead, SafetyCheck), Error> {
        let (digest, states) = self.read(&labels.cases)?;
        let (head, figures) = labels.fit(&states, &self.progress);
        Ok((self.file(&head, digest, HeadPurpose::Safety, json::to_value(&figures))?, figures))
    }

    fn read(&mut self, cases: &[Case]) -> Result<(String, States), Error> {
        let transcriber = Transcriber::new(&self.backbone, self.input.clone())?;
        if transcriber.size() > self.backbone.architecture().vocabulary() {
            return Err(Invalid("--base: its tokenizer has more tokens than its vocab_size".into()).into());
        }
        let digest = self.backbone.weights_digest()?;
        let backbone = Backbone {
            pooler: &mut self.pooler,
            transcriber: &transcriber,
            digest: &digest,
            layers: &self.layers,
            is_abandoned: &self.is_abandoned,
        };
        let states = States::compute(backbone, cases, &self.folder, &self.progress)?;
        Ok((digest, states))
    }

    fn file(
        self,
        head: &ScorerHead,
        backbone_digest: String,
        purpose: HeadPurpose,
        held_out: serde_json::Value,
    ) -> Result<TrainedHead, Error> {
        let Self { name: backbone, layers, input, credit, .. } = self;
        let format_version = HEAD_FORMAT_VERSION;
        Ok(head.file(&HeadConfig {
            format_version,
            backbone,
            backbone_digest,
            layers,
            input,
            purpose,
            credit,
            held_out,
        })?)
    }
}
