//! Queries about pools. A pool's row follows from its members': any copy creates or ends it to match them.

use std::collections::HashMap;

use gauntlet_proto::v1::Deployment;
use gauntlet_spine::now_millis;
use prost::Message;
use sea_orm::sea_query::{Expr, ExprTrait, SelectStatement};
use sea_orm::{ColumnTrait, DbErr, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait};

use super::entity::deployment::{Column, Entity};
use super::{Desired, Record, Store, update};
use crate::pool;

pub(super) fn is_pool() -> Expr {
    Column::Id.starts_with(pool::ID_PREFIX)
}

fn select(column: Column, condition: Expr) -> SelectStatement {
    Entity::find().select_only().column(column).filter(condition).into_query()
}

/// Matches the members of `pool`, provided that the lease `own` holds it.
fn members_held(own: &str, pool: &str) -> Expr {
    Column::Pool.in_subquery(select(Column::Id, Column::Id.eq(pool).and(Column::Lease.eq(own))))
}

impl Store {
    /// Creates each pool that a member names, and ends each whose members are all ending. If a member arrives just as
    /// its pool ends, the pool is created again once it is gone.
    pub(super) async fn keep_pools(&self) -> Result<(), DbErr> {
        let is_homeless = Column::Pool.is_not_null().and(Column::Pool.not_in_subquery(select(Column::Id, is_pool())));
        for Record { desired: Desired { spec, traceparent, .. }, .. } in
            self.records(Entity::find().filter(is_homeless)).await?
        {
            let id = pool::id_of(&spec).unwrap_or_default();
            self.put(&Desired { id, spec: pool::spec_of(&spec), traceparent }, None).await?;
        }
        let in_use = select(Column::Pool, Column::Pool.is_not_null().and(Column::Ending.eq(false)));
        let unused = is_pool().and(Column::Ending.eq(false)).and(Column::Id.not_in_subquery(in_use));
        Entity::update_many().filter(unused).col_expr(Column::Ending, Expr::value(true)).exec(&self.0).await.map(drop)
    }

    /// Gives each pool among `records` its members, and the scaling that follows from theirs.
    pub(super) async fn with_members(&self, mut records: Vec<Record>) -> Result<Vec<Record>, DbErr> {
        let mut members = HashMap::<_, Vec<_>>::new();
        let pools = records.iter().filter(|record| record.desired.is_pool()).map(|record| &record.desired.id);
        for member in self.records(Entity::find().filter(Column::Pool.is_in(pools)).order_by_asc(Column::Id)).await? {
            members.entry(pool::id_of(&member.desired.spec).unwrap_or_default()).or_default().push(member);
        }
        for record in records.iter_mut().filter(|record| record.desired.is_pool()) {
            record.members = members.remove(&record.desired.id).unwrap_or_default();
            record.scaling = pool::scaling_of(record.members.iter().filter(|it| !it.ending).map(|it| it.scaling));
            self.follow_artifacts(record).await?;
        }
        Ok(records)
    }

    /// A pool loads its first member's artifacts, which may be collected once that member has left. It then changes to
    /// another member's, which have the same content. That restarts its replicas, so it waits until one has to start.
    async fn follow_artifacts(&self, record: &mut Record) -> Result<(), DbErr> {
        let specs = || record.members.iter().filter(|it| !it.ending).map(|it| pool::spec_of(&it.desired.spec));
        let Deployment { addresses, last_error, .. } = &record.observed;
        let must_start = addresses.is_empty() || (addresses.len() < record.wanted as usize && !last_error.is_empty());
        if let Some(spec) = specs().next().filter(|_| must_start && specs().all(|it| it != record.desired.spec)) {
            update(&record.desired.id).col_expr(Column::Spec, Expr::value(spec.encode_to_vec())).exec(&self.0).await?;
            record.desired.spec = spec;
        }
        Ok(())
    }

    /// Describes deployments as callers see them, which for a member depends on its pool.
    pub async fn describe(&self, records: Vec<Record>) -> Result<Vec<Deployment>, DbErr> {
        let pool_of = |record: &Record| pool::id_of(&record.desired.spec);
        let (ids, mut pools) = (Vec::from_iter(records.iter().filter_map(pool_of)), Vec::new());
        if !ids.is_empty() {
            pools = self.records(Entity::find().filter(Column::Id.is_in(ids)).filter(Column::Ending.eq(false))).await?;
        }
        let pools = HashMap::<_, Deployment>::from_iter(pools.into_iter().map(|it| (it.desired.id.clone(), it.into())));
        let leased = self.leased_machines(now_millis()).await?;
        let describe = |record: Record| {
            let deployment = match pool_of(&record) {
                Some(id) => pool::describe(record.into(), pools.get(&id)),
                None => record.into(),
            };
            Deployment { hardware_leased: deployment.machines.iter().any(|it| leased.contains(it)), ..deployment }
        };
        Ok(records.into_iter().map(describe).collect())
    }

    pub async fn observe_member(&self, own: &str, pool: &str, id: &str, served: &Deployment) -> Result<(), DbErr> {
        let member = update(id).filter(members_held(own, pool));
        member.col_expr(Column::Observed, Expr::value(served.encode_to_vec())).exec(&self.0).await.map(drop)
    }

    /// Removes a member that is ending, and that no replica serves any more.
    pub async fn forget_member(&self, own: &str, pool: &str, id: &str) -> Result<(), DbErr> {
        let member = Column::Id.eq(id).and(Column::Ending.eq(true)).and(members_held(own, pool));
        Entity::delete_many().filter(member).exec(&self.0).await.map(drop)
    }
}
