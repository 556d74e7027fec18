use sea_orm::entity::prelude::*;

/// The battle is stored as its API message. The other columns exist to be searched and counted.
#[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
#[sea_orm(table_name = "battles")]
pub struct Model {
    #[sea_orm(primary_key)]
    pub sequence: i64,
    pub key: String,
    pub judge: String,
    pub conversation_set: String,
    pub conversation: i32,
    pub left_id: String,
    pub right_id: String,
    pub left_failed: bool,
    pub right_failed: bool,
    pub outcome: i32,
    pub created_at: i64,
    pub battle: Vec<u8>,
}

#[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
pub enum Relation {}

impl ActiveModelBehavior for ActiveModel {}
