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
        let chat = self.fetch_one(&self.model, &self.parts, self.profile, usual, on_download.clone()).await?;
        let reward = self.fetch_reward(self.profile.unwrap_or(usual), on_download).await?;
        Ok([chat].into_iter().chain(reward).collect())
    }

    /// As in a submission, the reward model is int8 whenever the `chat` model is quantized.
    pub(crate) async fn fetch_reward(
        &self,
        chat: Profile,
        on_download: OnDownload,
    ) -> anyhow::Result<Option<FetchedModel>> {
        let Some(name) = &self.reward_model else { return Ok(None) };
        let usual = if chat == Profile::None { Profile::None } else { Profile::Int8 };
        self.fetch_one(name, &PartArgs::default(), None, usual, on_download).await.map(Some)
    }

    async fn fetch_one(
        &self,
        name: &str,
        parts: &PartArgs,
        wanted: Option<Profile>,
        usual: Profile,
        on_download: OnDownload,
    ) -> anyhow::Result<FetchedModel> {
        let fetch = async {
            let (found, args) = (parts.sources(name)?.fetch(None, on_download).await?, self.clone());
            let is_float = found.checkpoint.format().is_none();
            let profile = Profile::resolve(wanted.or(is_float.then_some(usual)), &found.checkpoint)?;
            let must_calibrate = is_float && matches!(profile, Profile::Int4 | Profile::Auto);
            tokio::task::spawn_blocking(move || args.prepare(found, profile, must_calibrate)).await?
        };
        fetch.await.with_context(|| name.to_owned())
    }

    /// With `must_write`, the model is served from a temporary artifact.
    pub(crate) fn prepare(&self, found: Inspected, profile: Profile, must_write: bool) -> anyhow::Result<FetchedModel> {
        let Inspected { checkpoint: source, revision, warnings, .. } = found;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let manifest = source.listing().manifest.as_ref();
        let revision = manifest.and_then(|manifest| manifest.source_revision.clone()).unwrap_or(revision);
        if !must_write {
            source.verify()?;
            return Ok(FetchedModel { checkpoint: source, profile, revision, _folder: None });
        }
        tracing::info!(
            "making its artifact takes time at every start: `gauntlet quantize` does it once and saves the result"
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
