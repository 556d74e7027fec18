//! Submissions' answers. Rows are only ever added, and the first answer to a conversation stays.

use gauntlet_db::text;
use gauntlet_proto::v1::Answer;
use prost::Message;
use sea_orm::ActiveValue::{NotSet, Set};
use sea_orm::entity::prelude::*;
use sea_orm::sea_query::OnConflict;
use sea_orm::{QueryOrder, QuerySelect, QueryTrait};

use super::Store;

#[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
#[sea_orm(table_name = "answers")]
pub struct Model {
    #[sea_orm(primary_key)]
    pub sequence: i64,
    pub submission_id: String,
    pub conversation_id: String,
    pub answer: Vec<u8>,
}

#[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
pub enum Relation {}

impl ActiveModelBehavior for ActiveModel {}

impl Store {
    pub async fn add_answer(&self, answer: &Answer) -> Result<(), DbErr> {
        let row = ActiveModel {
            sequence: NotSet,
            submission_id: Set(answer.submission_id.clone()),
            conversation_id: Set(answer.conversation_id.clone()),
            answer: Set(answer.encode_to_vec()),
        };
        let mut insert = Entity::insert(row).into_query();
        insert.on_conflict(OnConflict::columns([Column::SubmissionId, Column::ConversationId]).do_nothing().to_owned());
        self.database.execute(&insert).await.map(drop)
    }

    /// A submission's answers with their places, from after the place `after`. With no `conversation_ids`, all count.
    pub async fn answers(
        &self,
        submission_id: &str,
        conversation_ids: &[String],
        (after, limit): (i64, usize),
        ids_only: bool,
    ) -> Result<Vec<(i64, Answer)>, DbErr> {
        let named = (!conversation_ids.is_empty())
            .then(|| Column::ConversationId.is_in(conversation_ids.iter().map(|id| text(id))));
        let rows =
            Entity::find().filter(Column::SubmissionId.eq(text(submission_id))).apply_if(named, QueryFilter::filter);
        let rows = rows.filter(Column::Sequence.gt(after)).order_by_asc(Column::Sequence).limit(limit as u64);
        if ids_only {
            let ids =
                rows.select_only().columns([Column::Sequence, Column::ConversationId]).into_tuple::<(i64, String)>();
            let named =
                |conversation_id| Answer { submission_id: submission_id.into(), conversation_id, ..Answer::default() };
            return Ok(ids.all(&self.database).await?.into_iter().map(|(place, id)| (place, named(id))).collect());
        }
        rows.all(&self.database)
            .await?
            .iter()
            .map(|row| Ok((row.sequence, gauntlet_db::decode(&row.answer)?)))
            .collect()
    }
}
