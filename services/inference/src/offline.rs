//! Loads models for direct use on the caller's thread, with no engine or server. Training uses this.

use gauntlet_checkpoint::Checkpoint;
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_device::{Device, DeviceArgs, on_device};
use gauntlet_diagnostics::selftest::open_tested;
use gauntlet_engine::models::{Classifier, Pooler, load_classifier, load_pooler};
use gauntlet_text::{Conversation, PassageTokenizer};

use crate::replica::reward;

pub struct Offline(Device);

impl Offline {
    pub fn new(args: &DeviceArgs) -> anyhow::Result<Self> {
        open_tested(args, args.gpu()?).map(Self)
    }

    pub fn pooler(&self, backbone: &Checkpoint, layers: &[usize]) -> anyhow::Result<Pooler> {
        let profile = Profile::as_scorer(backbone)?;
        Ok(on_device!(&self.0, |ops| load_pooler(ops, backbone, profile, layers))?)
    }

    pub fn reward_model(&self, checkpoint: &Checkpoint) -> anyhow::Result<RewardModel> {
        checkpoint.architecture().check_gives_reward()?;
        let profile = Profile::as_scorer(checkpoint)?;
        let classifier = on_device!(&self.0, |ops| load_classifier(ops, checkpoint, profile))?;
        Ok(RewardModel { classifier, tokenizer: PassageTokenizer::of(checkpoint)? })
    }
}

pub struct RewardModel {
    classifier: Box<dyn Classifier>,
    tokenizer: PassageTokenizer,
}

impl RewardModel {
    pub fn score(&mut self, conversation: &Conversation, replies: &[String]) -> anyhow::Result<Vec<f64>> {
        let (passages, mut scores) = (self.tokenizer.replies(conversation, replies)?, Vec::new());
        while scores.len() < passages.len() {
            scores
                .extend(self.classifier.classify_some(&passages[scores.len()..])?.iter().map(|it| reward(&it.logits)));
        }
        Ok(scores)
    }
}
