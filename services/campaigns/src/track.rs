//! What every part of the service works with: its records, and its calls to the builder and the racer.

use gauntlet_db::Lock;
use gauntlet_patch::{PatchStore, Repository};
use gauntlet_proto::v1::*;
use gauntlet_spine::streams::Reporter;
use gauntlet_workflow::{StageError, Store};
use sea_orm::DatabaseConnection;
use tokio::sync::RwLock;

use crate::config::{Config, Upstreams};
use crate::error::{Error, patch_failure};
use crate::store::{Campaigns, Entries, Rounds, UNDER_WAY};

pub struct Track {
    pub campaigns: Store<Campaigns>,
    pub entries: Store<Entries>,
    pub rounds: Store<Rounds>,
    pub config: Config,
    pub upstreams: Upstreams,
    /// Held from counting a submitter's entries until adding one.
    pub admission: Lock,
    /// Held from finding that a campaign has no round under way until making one.
    pub seating: Lock,
    /// Builds share this and a race takes it alone, so a race waits for a build however long that takes.
    builds: RwLock<()>,
}

impl Track {
    pub fn new(database: &DatabaseConnection, config: Config, upstreams: Upstreams) -> Self {
        Self {
            campaigns: Store::new(database, &upstreams.bus),
            entries: Store::new(database, &upstreams.bus),
            rounds: Store::new(database, &upstreams.bus),
            admission: Lock::new(database, "entry admission"),
            seating: Lock::new(database, "seating"),
            builds: RwLock::default(),
            config,
            upstreams,
        }
    }

    pub fn patches(&self) -> PatchStore {
        PatchStore::new(&self.config.artifacts)
    }

    pub async fn round_under_way(&self, campaign: &str) -> Result<Option<Round>, Error> {
        Ok(self.rounds.with_status(UNDER_WAY).await?.into_iter().find(|round| round.campaign == campaign))
    }

    /// Returns the id of the entry that leads the campaign, or an empty one.
    pub async fn leader_of(&self, campaign: &str) -> Result<String, tonic::Status> {
        let request = GetCampaignStandingsRequest { campaign: campaign.into() };
        Ok(self.upstreams.ranking.standings().get_campaign_standings(request).await?.into_inner().leader_id)
    }

    pub async fn repository(&self, engine: &EngineSpec) -> Result<Repository, StageError> {
        let cache = std::path::absolute(self.config.data.join("repositories"))?;
        let fetched = Repository::fetch(&cache, &engine.repository, &engine.commit).await;
        fetched.map_err(|error| patch_failure(error).of("engine.repository", &engine.repository))
    }

    /// An empty `patch_sha256` builds the baseline.
    pub async fn build(
        &self,
        spec: &CampaignSpec,
        patch_sha256: &str,
        reporter: &Reporter,
    ) -> Result<Build, StageError> {
        let request = BuildRequest {
            campaign: spec.name.clone(),
            engine: spec.engine.clone(),
            patch_sha256: patch_sha256.into(),
        };
        reporter.report(Progress::items("waiting for a race to end", 0, 0));
        let _building = self.builds.read().await;
        let build = async { Ok(reporter.follow(self.upstreams.builder.builder().build(request).await?).await?) };
        self.config.machine.heavy(build).await
    }

    pub async fn race(&self, request: RunRaceRequest, reporter: &Reporter) -> Result<Race, StageError> {
        reporter.report(Progress::items("waiting for other work to end", 0, 0));
        let _no_builds = self.builds.write().await;
        let race = async { Ok(reporter.follow(self.upstreams.racer.races().run_race(request).await?).await?) };
        self.config.machine.timed(race).await
    }
}
