//! Reading many submissions.

use gauntlet_proto::v1::{Submission, SubmissionStatus};
use sea_orm::{
    ColumnTrait, DbErr, EntityTrait, Order, PaginatorTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait, Select,
};

use super::Store;
use super::entity::{Column, Entity};

/// An empty field selects nothing out.
#[derive(Clone, Copy, Default)]
pub struct Selection<'a> {
    pub statuses: &'a [i32],
    pub ids: &'a [String],
}

impl Selection<'_> {
    fn find(self) -> Select<Entity> {
        let statuses = (!self.statuses.is_empty()).then(|| Column::Status.is_in(self.statuses.iter().copied()));
        let ids = (!self.ids.is_empty()).then(|| Column::Id.is_in(self.ids.iter().map(|id| gauntlet_db::text(id))));
        Entity::find().apply_if(statuses, QueryFilter::filter).apply_if(ids, QueryFilter::filter)
    }
}

impl Store {
    pub async fn all(&self, statuses: &[SubmissionStatus]) -> Result<Vec<Submission>, DbErr> {
        let statuses = Vec::from_iter(statuses.iter().map(|&status| i32::from(status)));
        let query = Selection { statuses: &statuses, ids: &[] }.find().order_by_asc(Column::Sequence);
        Ok(self.read(query, Column::Sequence).await?.into_iter().map(|(_, submission)| submission).collect())
    }

    /// Submissions with their place in the order of arrival, from beyond the place `after`, or from one end if it is 0.
    pub async fn list(
        &self,
        only: Selection<'_>,
        newest_first: bool,
        after: i64,
        limit: u64,
    ) -> Result<Vec<(i64, Submission)>, DbErr> {
        let (order, beyond) = if newest_first {
            (Order::Desc, Column::Sequence.lt(after))
        } else {
            (Order::Asc, Column::Sequence.gt(after))
        };
        let query = only.find().apply_if((after != 0).then_some(beyond), QueryFilter::filter);
        self.read(query.order_by(Column::Sequence, order).limit(limit), Column::Sequence).await
    }

    pub async fn count(&self, only: Selection<'_>) -> Result<u64, DbErr> {
        only.find().select_only().column(Column::Status).count(&self.database).await
    }

    /// Submissions with the place of their latest change, in that order, from after the place `after`.
    pub async fn changes(&self, after: i64, limit: u64) -> Result<Vec<(i64, Submission)>, DbErr> {
        let query = Entity::find().filter(Column::Changed.gt(after)).order_by_asc(Column::Changed);
        self.read(query.limit(limit), Column::Changed).await
    }

    async fn read(&self, query: Select<Entity>, place: Column) -> Result<Vec<(i64, Submission)>, DbErr> {
        let rows = query.select_only().columns([place, Column::Submission]).into_tuple::<(i64, Vec<u8>)>();
        let rows = rows.all(&self.database).await?;
        rows.into_iter().map(|(place, submission)| Ok((place, gauntlet_db::decode(&submission)?))).collect()
    }
}
