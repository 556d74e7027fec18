//! Loads the models onto a device and starts the engine.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, anyhow, ensure};
use gauntlet_cuda::Footprint;
use gauntlet_device::{Device, on_device};
use gauntlet_engine::models::{CacheSize, Classifier, load_classifier, load_decider, load_decoder};
use gauntlet_engine::{BLOCK_TOKENS, Engine, EngineConfig, Generator};
use gauntlet_proto::v1::ChatSettings;
use gauntlet_requests::Settings;
use gauntlet_text::{DecisionPrompt, PassageTokenizer, Tokenizer};

use crate::args::ModelArgs;
use crate::model::FetchedModel;
use crate::replica::{ClassifierHead, Replica};

pub type LoadedClassifier = (Box<dyn Classifier>, ClassifierHead);

impl ModelArgs {
    /// Loads `models`, which come from [`Self::fetch`], and starts an engine that holds up to `requests`.
    pub fn start(
        &self,
        device: &Device,
        models: &[FetchedModel],
        defaults: Option<ChatSettings>,
        requests: usize,
    ) -> anyhow::Result<Replica> {
        let (chat, reward) = match models {
            [only] if only.checkpoint.architecture().classes.is_some() => (None, Some(only)),
            _ => (models.first(), models.get(1)),
        };
        let settings = Settings::resolve(&defaults.clone().unwrap_or_default(), true)?;
        let (mut config, mut on_gpu) = (EngineConfig { requests, ..EngineConfig::default() }, None);
        if let Device::Cuda(cuda) = device {
            let footprint = Footprint::of(models.iter().map(|model| (&model.checkpoint, model.profile)));
            on_gpu = Some(self.cache.on_gpu(cuda, footprint, &settings).with_context(|| self.model.clone())?);
            config.step_tokens = gauntlet_cuda::STEP_TOKENS;
        }
        if models[0].checkpoint.decision_head().is_some() {
            ensure!(models.len() == 1, "--reward-model: a decision model writes no replies to choose from");
            ensure!(defaults.is_none(), "--settings: a decision model does not chat");
            let cache = self.cache.for_chat(on_gpu, &settings, 0)?;
            return self.start_deciding(device, &models[0], cache, config).with_context(|| self.model.clone());
        }
        let reward = reward.map(|reward| match chat {
            Some(_) => self.reward_model(device, reward),
            None => self.classifier(device, reward).with_context(|| self.model.clone()),
        });
        let (classifier, head) = reward.transpose()?.unzip();

        let reward_cache = classifier.as_ref().map_or(0, |classifier| classifier.cache_bytes());
        let cache = self.cache.for_chat(on_gpu, &settings, reward_cache)?;
        let generator =
            chat.map(|chat| self.generator(device, chat, cache).with_context(|| self.model.clone())).transpose()?;
        let chat_cache = generator.as_ref().map_or(0, |generator| generator.decoder.shape().cache_bytes);
        Ok(Replica {
            adapter: None,
            model: self.model.clone(),
            revision: models[0].revision.clone(),
            tokenizer: generator.as_ref().map(|generator| generator.tokenizer.clone()),
            head: head.map(Arc::new),
            decision_prompt: None,
            defaults,
            thinks_unasked: Default::default(),
            hardware: device.hardware(),
            weight_bytes: models.iter().map(FetchedModel::weight_bytes).sum(),
            cache_bytes: (chat_cache + reward_cache) as u64,
            engine: Engine::start(generator, classifier, config)?,
        })
    }

    fn start_deciding(
        &self,
        device: &Device,
        model @ FetchedModel { checkpoint, profile, .. }: &FetchedModel,
        mut cache: CacheSize,
        config: EngineConfig,
    ) -> anyhow::Result<Replica> {
        if self.cache.kv_cache_mib.is_none() {
            cache.blocks = checkpoint.architecture().context.div_ceil(BLOCK_TOKENS);
        }
        let (decider, prompt) = together(
            || on_device!(device, |ops| load_decider(ops, checkpoint, *profile, cache)),
            || DecisionPrompt::of(checkpoint),
        )?;
        let decider = decider?;
        Ok(Replica {
            adapter: None,
            model: self.model.clone(),
            revision: model.revision.clone(),
            tokenizer: None,
            head: None,
            decision_prompt: Some(Arc::new(prompt?)),
            defaults: None,
            thinks_unasked: Default::default(),
            hardware: device.hardware(),
            weight_bytes: model.weight_bytes(),
            cache_bytes: decider.backbone.shape().cache_bytes as u64,
            engine: Engine::start_deciding(decider, config)?,
        })
    }

    fn generator(
        &self,
        device: &Device,
        FetchedModel { checkpoint, profile, .. }: &FetchedModel,
        cache: CacheSize,
    ) -> anyhow::Result<Generator> {
        let (decoder, tokenizer) = together(
            || on_device!(device, |ops| load_decoder(ops, checkpoint, *profile, cache)),
            || Tokenizer::load(checkpoint.folder()),
        )?;
        Ok(Generator {
            decoder: decoder?,
            tokenizer: Arc::new(tokenizer?),
            eos_tokens: checkpoint.listing().eos_tokens.clone(),
        })
    }

    pub(crate) fn reward_model(&self, device: &Device, model: &FetchedModel) -> anyhow::Result<LoadedClassifier> {
        let load = || {
            model.checkpoint.architecture().check_gives_reward()?;
            self.classifier(device, model)
        };
        load().with_context(|| self.reward_model.clone().unwrap_or_default())
    }

    fn classifier(
        &self,
        device: &Device,
        FetchedModel { checkpoint, profile, .. }: &FetchedModel,
    ) -> anyhow::Result<LoadedClassifier> {
        let architecture = checkpoint.architecture();
        let (classifier, tokenizer) = together(
            || on_device!(device, |ops| load_classifier(ops, checkpoint, *profile)),
            || PassageTokenizer::of(checkpoint),
        )?;
        let (classifier, tokenizer) = (classifier?, tokenizer?);
        ensure!(tokenizer.size() <= architecture.vocabulary(), "its tokenizer has more tokens than its vocab_size");
        Ok((classifier, ClassifierHead { tokenizer, classes: architecture.classes.clone().unwrap_or_default() }))
    }
}

/// Loads both in parallel, since parsing a tokenizer on one thread takes about as long as packing a small model's
/// weights on all of them.
fn together<W, T: Send>(weights: impl FnOnce() -> W, tokenizer: impl FnOnce() -> T + Send) -> anyhow::Result<(W, T)> {
    thread::scope(|scope| {
        let parsing = scope.spawn(tokenizer);
        Ok((weights(), parsing.join().map_err(|_| anyhow!("its tokenizer cannot be read"))?))
    })
}
