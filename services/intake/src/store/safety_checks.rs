//! How far each safety scorer was found to agree with people.

use gauntlet_proto::v1::SafetyCheck;
use prost::Message;
use sea_orm::ActiveValue::{NotSet, Set};
use sea_orm::QueryOrder;
use sea_orm::entity::prelude::*;

use super::Store;

#[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
#[sea_orm(table_name = "safety_checks")]
pub struct Model {
    #[sea_orm(primary_key)]
    pub sequence: i64,
    /// The digest of all that decides its flags.
    pub scorer: String,
    pub figures: Vec<u8>,
}

#[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
pub enum Relation {}

impl ActiveModelBehavior for ActiveModel {}

impl Store {
    pub async fn add_safety_check(&self, scorer: &str, check: &SafetyCheck) -> Result<(), DbErr> {
        let row = ActiveModel { sequence: NotSet, scorer: Set(scorer.into()), figures: Set(check.encode_to_vec()) };
        Entity::insert(row).exec_without_returning(&self.database).await.map(drop)
    }

    /// Oldest first.
    pub async fn safety_checks(&self, scorer: &str) -> Result<Vec<SafetyCheck>, DbErr> {
        let rows = Entity::find().filter(Column::Scorer.eq(scorer)).order_by_asc(Column::Sequence);
        rows.all(&self.database).await?.iter().map(|row| gauntlet_db::decode(&row.figures)).collect()
    }
}
