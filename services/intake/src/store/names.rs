//! Stable names. Each is one row, so a change is whole or absent.

use gauntlet_proto::v1::StableName;
use prost::Message;
use sea_orm::ActiveValue::Set;
use sea_orm::entity::prelude::*;
use sea_orm::sea_query::OnConflict;
use sea_orm::{QueryOrder, QuerySelect};

use super::Store;

#[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
#[sea_orm(table_name = "names")]
pub struct Model {
    #[sea_orm(primary_key, auto_increment = false)]
    pub id: String,
    /// The record without its past, which is all that gateways and lists read.
    pub brief: Vec<u8>,
    pub record: Vec<u8>,
}

#[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
pub enum Relation {}

impl ActiveModelBehavior for ActiveModel {}

impl Store {
    pub async fn name(&self, id: &str, is_brief: bool) -> Result<Option<StableName>, DbErr> {
        let column = if is_brief { Column::Brief } else { Column::Record };
        let row = Entity::find_by_id(gauntlet_db::text(id)).select_only().column(column).into_tuple::<Vec<u8>>();
        row.one(&self.database).await?.map(|bytes| gauntlet_db::decode(&bytes)).transpose()
    }

    /// Every name in brief, in alphabetical order.
    pub async fn names(&self) -> Result<Vec<StableName>, DbErr> {
        let rows = Entity::find().select_only().column(Column::Brief).order_by_asc(Column::Id).into_tuple::<Vec<u8>>();
        rows.all(&self.database).await?.iter().map(|bytes| gauntlet_db::decode(bytes)).collect()
    }

    pub async fn put_name(&self, name: &StableName) -> Result<(), DbErr> {
        let brief = StableName { earlier: Vec::new(), history: Vec::new(), ..name.clone() }.encode_to_vec();
        let row = ActiveModel { id: Set(name.id.clone()), brief: Set(brief), record: Set(name.encode_to_vec()) };
        let replace = OnConflict::column(Column::Id).update_columns([Column::Brief, Column::Record]).to_owned();
        Entity::insert(row).on_conflict(replace).exec_without_returning(&self.database).await.map(drop)
    }

    pub async fn delete_name(&self, id: &str) -> Result<(), DbErr> {
        Entity::delete_by_id(id).exec(&self.database).await.map(drop)
    }
}
