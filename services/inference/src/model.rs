//! Fetches the models that the flags name, and chooses the profile to load each with.

use anyhow::Context;
use gauntlet_checkpoint::Checkpoint;
use gauntlet_quantize::{Destination, Job, Options};

use gauntlet_checkpoint::quantization::Profile;
use gauntlet_hub::{Inspected, OnDownload, PartArgs};
use tempfile::TempDir;

use crate::args::ModelArgs;

pub struct FetchedModel {
    pub checkpoint: Checkpoint,
    pub profile: Profile,
    pub revision: String,
    /// Keeps a temporary checkpoint's folder alive.
    pub _folder: Option<TempDir>,
}

impl FetchedModel {
    pub fn weight_bytes(&self) -> u64 {
        self.profile.size_of(&self.checkpoint)
    }
}

impl ModelArgs {
    /// Fetches the model, followed by the reward model if there is one. `usual` is the profile for float weights when
    /// `--profile` is not given.
    pub async fn fetch(&self, usual: Profile, on_download: OnDownload) -> anyhow::Result<Vec<FetchedModel>> {
        // As in a submission, the reward model is int8 whenever the chat model is quantized.
        let for_reward = if self.profile.unwrap_or(usual) == Profile::None { Profile::None } else { Profile::Int8 };
        let reward = self.reward_model.iter().map(|name| (name, PartArgs::default(), None, for_reward));
        let mut models = Vec::new();
        for (name, parts, wanted, usual) in
            [(&self.model, self.parts.clone(), self.profile, usual)].into_iter().chain(reward)
        {
            let fetch = async {
                let (found, args) = (parts.sources(name)?.fetch(None, on_download.clone()).await?, self.clone());
                let wanted = wanted.or(found.checkpoint.format().is_none().then_some(usual));
                tokio::task::spawn_blocking(move || args.prepare(found, wanted)).await?
            };
            models.push(fetch.await.with_context(|| name.clone())?);
        }
        Ok(models)
    }

    fn prepare(&self, found: Inspected, wanted: Option<Profile>) -> anyhow::Result<FetchedModel> {
        let Inspected { checkpoint: source, revision, warnings, .. } = found;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let manifest = source.listing().manifest.as_ref();
        let revision = manifest.and_then(|manifest| manifest.source_revision.clone()).unwrap_or(revision);
        let profile = Profile::resolve(wanted, &source)?;
        if source.format().is_some() || !matches!(profile, Profile::Int4 | Profile::Auto) {
            source.verify()?;
            return Ok(FetchedModel { checkpoint: source, profile, revision, _folder: None });
        }
        tracing::info!(
            "calibrating takes minutes at every start: `gauntlet quantize` does it once and saves the result"
        );
        let (options, folder) =
            (Options::resolve(&profile.to_string(), &Default::default(), Default::default())?, TempDir::new()?);
        let (job, path) = (
            Job { source, source_revision: None, base_revision: None, reference: None, options },
            folder.path().join("artifact"),
        );
        job.run(&self.device.cpu()?, &Destination::Folder(path.clone()), &|_, _, _| Ok(()))?;
        // The profile is read back, because an int4 artifact holds only int8 if no group size divides its rows.
        let checkpoint = Checkpoint::open(&path)?;
        Ok(FetchedModel { profile: Profile::stored_in(&checkpoint), checkpoint, revision, _folder: Some(folder) })
    }
}
