//! Leases on machines, which timed work holds so that other work keeps off them.

use std::collections::HashSet;

use gauntlet_db::text;
use sea_orm::sea_query::{Expr, OnConflict};
use sea_orm::{ColumnTrait, DbErr, EntityTrait, PaginatorTrait, QueryFilter, Set};

use super::Store;
use super::entity::hardware_lease::{ActiveModel, Column, Entity};

impl Store {
    /// Gives `holder` all of `machines` until `ends_at`, or none if another holds any. What it holds already is renewed.
    pub async fn lease_machines(
        &self,
        holder: &str,
        machines: &[String],
        [now, ends_at]: [i64; 2],
    ) -> Result<bool, DbErr> {
        Entity::delete_many().filter(Column::EndsAt.lte(now)).exec(&self.0).await?;
        for machine in machines {
            let row = ActiveModel { machine: Set(machine.clone()), holder: Set(text(holder)), ends_at: Set(ends_at) };
            let keep_existing = OnConflict::column(Column::Machine).do_nothing().to_owned();
            Entity::insert(row).on_conflict(keep_existing).exec_without_returning(&self.0).await?;
        }
        let others = Entity::find().filter(Column::Machine.is_in(machines)).filter(Column::Holder.ne(text(holder)));
        if others.count(&self.0).await? > 0 {
            return self.release_machines(holder).await.map(|()| false);
        }
        let own = Entity::update_many().filter(Column::Holder.eq(text(holder)));
        own.col_expr(Column::EndsAt, Expr::value(ends_at)).exec(&self.0).await.map(|_| true)
    }

    pub async fn release_machines(&self, holder: &str) -> Result<(), DbErr> {
        Entity::delete_many().filter(Column::Holder.eq(text(holder))).exec(&self.0).await.map(drop)
    }

    pub(super) async fn leased_machines(&self, now: i64) -> Result<HashSet<String>, DbErr> {
        let leases = Entity::find().filter(Column::EndsAt.gt(now)).all(&self.0).await?;
        Ok(leases.into_iter().map(|lease| lease.machine).collect())
    }
}
