//! The folder that an external engine loads its chat model from.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, ensure};
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_checkpoint::{ForeignModel, MANIFEST_FILE, verify_artifact};
use gauntlet_hub::{Found, OnDownload};
use gauntlet_quantize::check_foreign_profile;
use tokio::task::spawn_blocking;

use crate::args::ModelArgs;
use crate::model::FetchedModel;

pub enum ModelFiles {
    Known(Box<FetchedModel>),
    Foreign { model: ForeignModel, revision: String },
}

/// What the replica needs to know of either kind.
pub struct Facts<'a> {
    pub folder: &'a Path,
    pub architecture: &'a str,
    pub vocabulary: usize,
    pub eos_tokens: &'a BTreeSet<u32>,
    pub revision: &'a str,
    pub weight_bytes: u64,
}

impl ModelFiles {
    pub async fn fetch(args: &ModelArgs, on_download: OnDownload) -> anyhow::Result<Self> {
        let fetch = async {
            let found = args.parts.sources(&args.model)?.find_any(None, Some(on_download), true).await?;
            let args = args.clone();
            spawn_blocking(move || Self::prepare(&args, found)).await?
        };
        fetch.await.with_context(|| args.model.clone())
    }

    fn prepare(args: &ModelArgs, found: Found) -> anyhow::Result<Self> {
        match found {
            Found::Known(found) => {
                let (checkpoint, stored) = (&found.checkpoint, Profile::stored_in(&found.checkpoint));
                ensure!(
                    checkpoint.architecture().classes.is_none(),
                    "--engine: only our own serves a model that does not chat"
                );
                // The engine reads only files, so whatever our own does as it loads must be done beforehand.
                let profile = Profile::resolve(args.profile.or(Some(stored)), checkpoint)?;
                let must_write = profile != stored || checkpoint.has_adapter();
                Ok(Self::Known(args.prepare(*found, profile, must_write)?.into()))
            }
            Found::Foreign(found) => {
                check_foreign_profile(&found.model, args.profile)?;
                tracing::warn!("{}", found.warning());
                let folder = &found.model.folder;
                let manifest = folder.join(MANIFEST_FILE).is_file().then(|| verify_artifact(folder)).transpose()?;
                let revision = manifest.and_then(|it| it.source_revision).unwrap_or(found.revision);
                Ok(Self::Foreign { model: found.model, revision })
            }
        }
    }

    pub fn known(&self) -> Option<&FetchedModel> {
        match self {
            Self::Known(model) => Some(model),
            Self::Foreign { .. } => None,
        }
    }

    pub fn facts(&self) -> Facts<'_> {
        match self {
            Self::Known(model) => Facts {
                folder: model.checkpoint.folder(),
                architecture: &model.checkpoint.architecture().name,
                vocabulary: model.checkpoint.architecture().vocabulary(),
                eos_tokens: &model.checkpoint.listing().eos_tokens,
                revision: &model.revision,
                weight_bytes: model.checkpoint.size_bytes(),
            },
            Self::Foreign { model, revision } => Facts {
                folder: &model.folder,
                architecture: &model.name,
                vocabulary: model.vocabulary,
                eos_tokens: &model.eos_tokens,
                revision,
                weight_bytes: model.size_bytes,
            },
        }
    }
}
