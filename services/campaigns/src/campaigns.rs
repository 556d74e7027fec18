//! A campaign opens once its baseline has been pinned, built, and seen to keep the campaign's own rules.

use std::time::SystemTime;

use gauntlet_hub::Source;
use gauntlet_patch::{Change, Surface};
use gauntlet_proto::v1::*;
use gauntlet_spine::streams::Reporter;
use gauntlet_spine::trace;
use gauntlet_workflow::{Detail, StageError, detail, timeline};
use prost::Message;

use crate::error::{Error, patch_failure};
use crate::spec;
use crate::track::Track;
use crate::worker::RunsStages;

impl Track {
    pub async fn create(&self, given: CampaignSpec) -> Result<Campaign, Error> {
        let spec = spec::complete(given, self.config.args.campaign_network || !gauntlet_hub::is_confined())?;
        let new = Campaign {
            id: spec.name.clone(),
            spec_digest: blake3::hash(&spec.encode_to_vec()).to_string(),
            spec: Some(spec),
            status: CampaignStatus::Preparing.into(),
            create_time: Some(SystemTime::now().into()),
            timeline: [StageName::Fetched, StageName::Building, StageName::Racing].map(timeline::waiting).into(),
            ..Campaign::default()
        };
        self.campaigns.create(&new.id, Some(&new.id), &trace::current(), |_| new.clone()).await?;
        let reconcile = |campaign: &mut Campaign| match campaign.status() {
            CampaignStatus::Failed => {
                campaign.clone_from(&new);
                Ok(())
            }
            _ if campaign.spec_digest == new.spec_digest => Ok(()),
            _ => Err(Error::Exists(format!("name: the campaign {} exists, with another spec", new.id))),
        };
        self.campaigns.overrule(&new.id, reconcile).await
    }

    pub async fn close(&self, id: &str) -> Result<Campaign, Error> {
        let close = |campaign: &mut Campaign| {
            match campaign.status() {
                CampaignStatus::Preparing => campaign.conclude(
                    StageName::Unspecified,
                    Some(StageError::Submission("it was closed before it opened".into())),
                ),
                CampaignStatus::Open => campaign.set_status(CampaignStatus::Closed),
                _ => {}
            }
            Ok(())
        };
        self.campaigns.overrule(id, close).await
    }
}

impl RunsStages for Campaign {
    async fn run(&mut self, track: &Track, stage: StageName, reporter: &Reporter) -> Result<Detail, StageError> {
        let spec = self.spec.get_or_insert_default();
        match stage {
            StageName::Fetched => {
                if let ref source @ Source::Hub { ref repo, .. } = Source::parse(&spec.model)? {
                    let found =
                        source.inspect(None).await.map_err(|error| StageError::from(error).of("model", repo))?;
                    if found.checkpoint.is_overlay() {
                        let cause =
                            "model: an engine is given one folder, so it must hold whole weights and a tokenizer";
                        return Err(StageError::Submission(cause.into()));
                    }
                    spec.model = format!("{repo}@{}", found.revision);
                }
                let engine = spec.engine.get_or_insert_default();
                let repository = track.repository(engine).await?;
                engine.commit.clone_from(&repository.commit);
                let surface =
                    Surface::new(&spec.allowed_paths, &spec.forbidden_paths).map_err(StageError::Submission)?;
                let may_change = |path: String| surface.check(&Change { path, ..Change::default() }).is_ok();
                if !repository.files().await.map_err(patch_failure)?.into_iter().any(may_change) {
                    return Err(StageError::Submission(
                        "allowed_paths: they let a patch touch no file of this commit".into(),
                    ));
                }
                Ok(detail([("commit", repository.commit)]))
            }
            StageName::Building => match self.baseline.insert(track.build(spec, "", reporter).await?) {
                Build { image: Some(image), .. } => Ok(detail([("digest", image.digest.clone())])),
                Build { failure, .. } => Err(StageError::Submission(format!("the baseline does not build: {failure}"))),
            },
            _ => {
                let baseline = self.baseline.as_ref().and_then(|build| build.image.clone());
                let request = RunRaceRequest { campaign: Some(spec.clone()), baseline, ..RunRaceRequest::default() };
                let Race { void, baseline, .. } = track.race(request, reporter).await?;
                let figures = baseline.filter(|_| void.is_empty()).ok_or(StageError::Submission(void))?;
                Ok(detail([
                    ("p99_first_token_ms", format!("{:.0}", figures.p99_first_token_ms())),
                    ("p99_gap_ms", format!("{:.1}", figures.p99_gap_ms())),
                    ("mean_logprob", format!("{:.2}", figures.mean_logprob())),
                    ("miss_share", format!("{:.3}", figures.miss_share())),
                    ("distinct_share", format!("{:.2}", figures.distinct_share())),
                ]))
            }
        }
    }

    fn conclude(&mut self, stage: StageName, failure: Option<StageError>) {
        if let Some(error) = failure {
            timeline::cancel_the_rest(self);
            self.set_status(CampaignStatus::Failed);
            self.cause = error.to_string();
        } else if stage == StageName::Racing {
            self.set_status(CampaignStatus::Open);
        }
    }
}
