//! The pairs that callers have asked to compare. They are stored so that whichever copy holds the lease sees them.

use std::collections::HashSet;

use sea_orm::entity::prelude::*;
use sea_orm::sea_query::OnConflict;
use sea_orm::{IntoActiveModel, QueryOrder, QueryTrait};

use super::Store;

/// A request expires this long after it was last made. A caller who is waiting for the verdict keeps renewing it.
const LIFETIME_MILLIS: i64 = 24 * 3600 * 1000;
const ADDED_AT_ONCE: usize = 1000;

#[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
#[sea_orm(table_name = "requested_comparisons")]
pub struct Model {
    #[sea_orm(primary_key, auto_increment = false)]
    pub first_id: String,
    #[sea_orm(primary_key, auto_increment = false)]
    pub second_id: String,
    /// How many comparisons share the test's error rate, by a Bonferroni correction.
    #[sea_orm(primary_key, auto_increment = false)]
    pub family: i32,
    pub requested_at: i64,
}

#[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
pub enum Relation {}

impl ActiveModelBehavior for ActiveModel {}

impl Store {
    pub async fn request_comparisons(&self, pairs: &[([&str; 2], usize)], now: i64) -> Result<(), DbErr> {
        let row = |&([first, second], family): &([&str; 2], usize)| Model {
            first_id: first.into(),
            second_id: second.into(),
            family: family as i32,
            requested_at: now,
        };
        for pairs in pairs.chunks(ADDED_AT_ONCE) {
            let mut insert = Entity::insert_many(pairs.iter().map(row).map(Model::into_active_model)).into_query();
            let mut renew = OnConflict::columns([Column::FirstId, Column::SecondId, Column::Family]);
            self.database.execute(insert.on_conflict(renew.update_column(Column::RequestedAt).to_owned())).await?;
        }
        Ok(())
    }

    /// Removes requests, whichever side they name first. Another caller who still wants one renews it.
    pub async fn withdraw_comparisons(&self, pairs: &[([&str; 2], usize)]) -> Result<(), DbErr> {
        let unwanted =
            HashSet::<_>::from_iter(pairs.iter().flat_map(|&([a, b], family)| [(a, b, family), (b, a, family)]));
        for ([first, second], family) in self.requested_comparisons().await? {
            if unwanted.contains(&(&*first, &*second, family)) {
                Entity::delete_by_id((first, second, family as i32)).exec(&self.database).await?;
            }
        }
        Ok(())
    }

    pub async fn requested_comparisons(&self) -> Result<Vec<([String; 2], usize)>, DbErr> {
        let rows = Entity::find().order_by_asc(Column::RequestedAt).all(&self.database).await?;
        Ok(rows.into_iter().map(|row| ([row.first_id, row.second_id], row.family as usize)).collect())
    }

    pub async fn clear_comparisons(&self, now: i64) -> Result<(), DbErr> {
        Entity::delete_many().filter(Column::RequestedAt.lt(now - LIFETIME_MILLIS)).exec(&self.database).await.map(drop)
    }
}
