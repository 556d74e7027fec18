//! The lease under which one copy of the service holds battles before the judge.

use std::time::Duration;

use sea_orm::ActiveValue::Set;
use sea_orm::{ColumnTrait, DbErr, EntityTrait, ExprTrait, QueryFilter};

use super::Store;
use super::entity::turn::{ActiveModel, Column, Entity};

/// How long a copy that has died holds up the others.
pub const TURN: Duration = Duration::from_secs(6);

impl Store {
    /// Takes the turn or extends it. False while another has it.
    pub async fn take_turn(&self, holder: i64, now: i64) -> Result<bool, DbErr> {
        let taken =
            ActiveModel { holder: Set(holder), ends_at: Set(now + TURN.as_millis() as i64), ..Default::default() };
        let update = Entity::update_many().set(taken).filter(Column::Holder.eq(holder).or(Column::EndsAt.lte(now)));
        Ok(update.exec(&self.database).await?.rows_affected == 1)
    }

    pub async fn end_turn(&self, holder: i64) -> Result<(), DbErr> {
        let ended = ActiveModel { holder: Set(0), ends_at: Set(0), ..Default::default() };
        Entity::update_many().set(ended).filter(Column::Holder.eq(holder)).exec(&self.database).await.map(drop)
    }
}
