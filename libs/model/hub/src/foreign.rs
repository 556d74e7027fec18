//! Finds a model for another engine, which reads more architectures than ours does.

use gauntlet_checkpoint::{Error::Unsupported, ForeignModel, Header};

use crate::sources::Files;
use crate::{Error, Inspected, OnDownload, Sources};

pub enum Found {
    Known(Box<Inspected>),
    Foreign(InspectedForeign),
}

pub struct InspectedForeign {
    pub revision: String,
    pub model: ForeignModel,
}

impl InspectedForeign {
    pub fn warning(&self) -> String {
        format!(
            "our own engine cannot read this {}, so it is served as it is stored, and is neither quantized nor measured \
             by the gate",
            self.model.name
        )
    }
}

impl Sources {
    /// As [`Self::inspect`], or with `download` as [`Self::fetch`]. If `allow_foreign` is set, a chat model that only
    /// another engine could read is found too.
    pub async fn find_any(
        &self,
        pinned: Option<&str>,
        download: Option<OnDownload>,
        allow_foreign: bool,
    ) -> Result<Found, Error> {
        let known = match download.clone() {
            Some(on_download) => self.fetch(pinned, on_download).await,
            None => self.inspect(pinned).await,
        };
        match known {
            Err(Error::Checkpoint(cause @ Unsupported(_))) if allow_foreign && self.is_model_alone() => {
                match Box::pin(self.find_foreign(pinned, download)).await {
                    Err(Error::Checkpoint(Unsupported(_))) => Err(cause.into()),
                    found => found.map(Found::Foreign),
                }
            }
            known => known.map(|known| Found::Known(known.into())),
        }
    }

    async fn find_foreign(
        &self,
        pinned: Option<&str>,
        download: Option<OnDownload>,
    ) -> Result<InspectedForeign, Error> {
        let Files { revision, folder, names, on_hub, .. } = Files::of(&self.model, pinned).await?;
        let (model, mut headers) = (ForeignModel::describe(&folder, &names)?, Vec::new());
        if let Some(((repo, _), on_download)) = on_hub.as_ref().zip(download) {
            repo.download(&revision, &Vec::from_iter(model.shards.iter().map(String::as_str)), &on_download).await?;
        }
        for shard in &model.shards {
            headers.push(match &on_hub {
                Some((repo, snapshot)) => repo.header(snapshot, shard).await?,
                None => Header::read(&folder, shard)?,
            });
        }
        Ok(InspectedForeign { revision, model: model.with_sizes(&headers) })
    }
}
