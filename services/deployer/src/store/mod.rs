//! Stores the desired deployments, which copy supervises each, and their last observed state.

mod entity;
mod hardware;
mod leases;
mod migrations;
mod pools;
#[cfg(test)]
mod tests;

use gauntlet_db::{Location, text};
use gauntlet_proto::v1::{Deployment, DeploymentSpec, ReplicaState, Scaling};
use gauntlet_requests::engine::VllmArgs;
use prost::Message;
use sea_orm::sea_query::{Expr, ExprTrait, OnConflict};
use sea_orm::{
    ColumnTrait, DatabaseConnection, DbErr, EntityTrait, QueryFilter, QueryOrder, QuerySelect, Select, Set, UpdateMany,
};

use self::entity::deployment::{ActiveModel, Column, Entity, Model};
use crate::pool;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Desired {
    pub id: String,
    pub spec: DeploymentSpec,
    pub traceparent: String,
}

impl Desired {
    pub fn is_pool(&self) -> bool {
        self.id.starts_with(pool::ID_PREFIX)
    }

    /// Whether it is a judge or a safety scorer, which belongs to no submission.
    pub fn is_scorer(&self) -> bool {
        !self.is_pool() && self.spec.submission_id.is_empty() && self.spec.artifacts().next().is_some()
    }

    /// The flags that tell a replica of its external engine, if it has one.
    pub fn engine_args(&self, vllm: &VllmArgs) -> Vec<String> {
        let DeploymentSpec { engine, takes_adapters, .. } = &self.spec;
        let choice = [format!("--engine={engine}"), format!("--gpus={}", self.spec.gpu_count())];
        let flags =
            choice.into_iter().chain(vllm.for_replica()).chain(takes_adapters.then(|| "--takes-adapters".into()));
        flags.filter(|_| self.spec.has_external_engine()).collect()
    }

    /// The flags that tell a replica of its pool or its adapter. A replica with one adapter of its own has no budget.
    pub fn sharing_args(&self, adapter_memory_mib: u32) -> Vec<String> {
        let (flag, budget) = match self.spec.adapter() {
            _ if self.is_pool() => (format!("--pool={}", self.id), adapter_memory_mib),
            Some(key) => (format!("--adapter-artifact={key}"), u32::MAX),
            None => return Vec::new(),
        };
        vec![flag, format!("--adapter-memory-mib={budget}")]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub desired: Desired,
    pub scaling: Scaling,
    /// A count of wake requests. The supervisor wakes the deployment when it changes.
    pub wakes: i64,
    pub ending: bool,
    pub wanted: u32,
    observed: Deployment,
    /// A pool that was claimed has its members here, by id.
    pub members: Vec<Record>,
}

impl Record {
    pub fn shows(&self, wanted: u32, observed: &Deployment) -> bool {
        self.wanted == wanted && self.observed == *observed
    }

    pub fn addresses(&self) -> &[String] {
        &self.observed.addresses
    }

    pub fn state(&self) -> ReplicaState {
        Some(self.observed.state())
            .filter(|state| *state != ReplicaState::Unspecified)
            .unwrap_or(ReplicaState::Starting)
    }
}

impl TryFrom<Model> for Record {
    type Error = DbErr;

    fn try_from(row: Model) -> Result<Self, DbErr> {
        Ok(Self {
            desired: Desired { spec: gauntlet_db::decode(&row.spec)?, id: row.id, traceparent: row.traceparent },
            scaling: gauntlet_db::decode(&row.scaling.unwrap_or_default())?,
            wakes: row.wakes,
            ending: row.ending,
            wanted: row.wanted.unsigned_abs(),
            observed: gauntlet_db::decode(&row.observed.unwrap_or_default())?,
            members: Vec::new(),
        })
    }
}

impl From<Record> for Deployment {
    fn from(record: Record) -> Self {
        let (state, Record { desired: Desired { id, spec, .. }, scaling, wanted, observed, .. }) =
            (record.state(), record);
        Self { id, spec: Some(spec), scaling: Some(scaling), state: state.into(), wanted_replicas: wanted, ..observed }
    }
}

#[derive(Clone)]
pub struct Store(DatabaseConnection);

impl Store {
    pub async fn open(location: &Location) -> Result<Self, DbErr> {
        Ok(Self(gauntlet_db::open::<migrations::Migrator>(location, "deployer").await?))
    }

    /// Inserts the deployment, or renews its lifetime if it exists with the same spec. Returns the record that has its
    /// id, which may have another spec or be ending.
    pub async fn put(&self, desired: &Desired, expires_at: Option<i64>) -> Result<Option<Record>, DbErr> {
        let spec = desired.spec.encode_to_vec();
        let row = ActiveModel {
            id: Set(desired.id.clone()),
            spec: Set(spec.clone()),
            traceparent: Set(desired.traceparent.clone()),
            expires_at: Set(expires_at),
            pool: Set(pool::id_of(&desired.spec)),
            ..ActiveModel::default()
        };
        let keep_existing = OnConflict::column(Column::Id).do_nothing().to_owned();
        Entity::insert(row).on_conflict(keep_existing).exec_without_returning(&self.0).await?;
        let renew = update(&desired.id).col_expr(Column::ExpiresAt, Expr::value(expires_at));
        renew.filter(Column::Spec.eq(spec)).exec(&self.0).await?;
        self.get(&desired.id).await
    }

    pub async fn get(&self, id: &str) -> Result<Option<Record>, DbErr> {
        Entity::find_by_id(text(id)).one(&self.0).await?.map(Record::try_from).transpose()
    }

    /// Lists deployments by id, except pools and those that are being deleted.
    pub async fn list(&self, after: &str, limit: u64) -> Result<Vec<Record>, DbErr> {
        let present = Entity::find().filter(Column::Id.gt(text(after))).filter(Column::Ending.eq(false));
        self.records(present.filter(pools::is_pool().not()).order_by_asc(Column::Id).limit(limit)).await
    }

    /// The ids of those that have replicas of their own.
    #[cfg(feature = "kubernetes")]
    pub async fn ids(&self) -> Result<Vec<String>, DbErr> {
        Entity::find().filter(Column::Pool.is_null()).select_only().column(Column::Id).into_tuple().all(&self.0).await
    }

    pub async fn scale(&self, id: &str, scaling: Scaling) -> Result<(), DbErr> {
        update(id).col_expr(Column::Scaling, Expr::value(scaling.encode_to_vec())).exec(&self.0).await.map(drop)
    }

    pub async fn wake(&self, id: &str) -> Result<(), DbErr> {
        update(id).col_expr(Column::Wakes, Expr::col(Column::Wakes).add(1)).exec(&self.0).await.map(drop)
    }

    pub async fn end(&self, id: &str) -> Result<(), DbErr> {
        update(id).col_expr(Column::Ending, Expr::value(true)).exec(&self.0).await.map(drop)
    }

    pub async fn end_expired(&self, now: i64) -> Result<(), DbErr> {
        let expired = Entity::update_many().filter(Column::ExpiresAt.lte(now)).filter(Column::Ending.eq(false));
        expired.col_expr(Column::Ending, Expr::value(true)).exec(&self.0).await.map(drop)
    }

    async fn records(&self, query: Select<Entity>) -> Result<Vec<Record>, DbErr> {
        query.all(&self.0).await?.into_iter().map(Record::try_from).collect()
    }
}

fn update(id: &str) -> UpdateMany<Entity> {
    Entity::update_many().filter(Column::Id.eq(text(id)))
}
