//! Queries that a copy of the deployer makes under its lease. Its writes have no effect once another copy holds the
//! deployment.

use gauntlet_proto::v1::Deployment;
use prost::Message;
use sea_orm::sea_query::{Expr, ExprTrait, OnConflict};
use sea_orm::{ColumnTrait, DbErr, EntityTrait, IntoActiveModel, QueryFilter, QuerySelect, QueryTrait};

use super::entity::deployment::{Column, Entity};
use super::entity::lease;
use super::{Record, Store, update};

impl Store {
    /// Creates or renews the lease `own`. Returns every other lease, with its renewal count.
    pub async fn renew(&self, own: &str) -> Result<Vec<(String, i64)>, DbErr> {
        let once_more = Expr::col((lease::Entity, lease::Column::Renewals)).add(1);
        let renew = OnConflict::column(lease::Column::Id).value(lease::Column::Renewals, once_more).to_owned();
        let row = lease::Model { id: own.into(), renewals: 0 }.into_active_model();
        lease::Entity::insert(row).on_conflict(renew).exec_without_returning(&self.0).await?;
        lease::Entity::find().filter(lease::Column::Id.ne(own)).into_tuple().all(&self.0).await
    }

    /// Ends a lease, unless it has been renewed more than `renewals` times.
    pub async fn revoke(&self, id: &str, renewals: i64) -> Result<(), DbErr> {
        let stale = lease::Entity::delete_many().filter(lease::Column::Renewals.lte(renewals));
        stale.filter(lease::Column::Id.eq(id)).exec(&self.0).await.map(drop)
    }

    /// Frees the deployments whose lease has ended. Also clears their observed state, unless the replicas `live_on`.
    pub async fn free_abandoned(&self, live_on: bool) -> Result<(), DbErr> {
        let leases = lease::Entity::find().select_only().column(lease::Column::Id).into_query();
        let mut free = Entity::update_many().col_expr(Column::Lease, Expr::value(None::<String>));
        if !live_on {
            free = free.col_expr(Column::Observed, Expr::value(None::<Vec<u8>>));
        }
        let abandoned = Column::Lease.is_not_null().and(Column::Lease.not_in_subquery(leases));
        free.filter(abandoned).exec(&self.0).await.map(drop)
    }

    /// Takes every deployment that is free, and returns all that `own` holds.
    pub async fn claim(&self, own: &str) -> Result<Vec<Record>, DbErr> {
        self.keep_pools().await?;
        let free = Entity::update_many().filter(Column::Lease.is_null()).filter(Column::Pool.is_null());
        free.col_expr(Column::Lease, Expr::value(own)).exec(&self.0).await?;
        self.with_members(self.records(Entity::find().filter(Column::Lease.eq(own))).await?).await
    }

    /// Records the state of a deployment's replicas. Returns false if the lease `own` does not hold it.
    pub async fn observe(&self, own: &str, id: &str, wanted: u32, observed: &Deployment) -> Result<bool, DbErr> {
        let held = update(id).filter(Column::Lease.eq(own)).col_expr(Column::Wanted, Expr::value(wanted as i32));
        Ok(held.col_expr(Column::Observed, Expr::value(observed.encode_to_vec())).exec(&self.0).await?.rows_affected
            == 1)
    }

    /// Removes a deployment whose replicas have ended.
    pub async fn forget(&self, own: &str, id: &str) -> Result<(), DbErr> {
        let held = Entity::delete_many().filter(Column::Id.eq(id)).filter(Column::Lease.eq(own));
        held.filter(Column::Ending.eq(true)).exec(&self.0).await.map(drop)
    }
}
