//! Counts of replies and of signals for each user and submission. Single signals are kept only while they could be
//! repeated.

use gauntlet_db::{alone, text};
use gauntlet_proto::v1::{Exposure, Signal};
use gauntlet_spine::reply_id::ReplyId;
use sea_orm::sea_query::{Expr, ExprTrait, Func, OnConflict, Query};
use sea_orm::{Condition, ConnectionTrait, DbErr, FromQueryResult};

use super::Store;

const COUNTS: [&str; 6] = ["replies", "fallbacks", "retries", "continued", "thumbs_up", "thumbs_down"];

/// What one user got from one submission, and did with it.
#[derive(FromQueryResult)]
pub struct UserSignals {
    pub submission_id: String,
    pub voter_key: String,
    pub voter_user: String,
    pub replies: i64,
    pub fallbacks: i64,
    pub retries: i64,
    pub continued: i64,
    pub thumbs_up: i64,
    pub thumbs_down: i64,
}

fn count_of(signal: Signal) -> &'static str {
    match signal {
        Signal::Retry | Signal::Unspecified => "retries",
        Signal::Continued => "continued",
        Signal::ThumbUp => "thumbs_up",
        Signal::ThumbDown => "thumbs_down",
    }
}

impl Store {
    pub async fn add_exposures(&self, mut exposures: Vec<Exposure>) -> Result<(), DbErr> {
        // Two gateways that lock the same rows in different orders would deadlock.
        exposures.sort_by(|a, b| a.id.cmp(&b.id));
        let mut insert = Query::insert();
        insert.into_table("exposures");
        insert.columns(["id", "name", "submission_id", "voter_key", "voter_user", "replies", "fallbacks"]);
        for Exposure { id, name, submission_id, key_name, user, num_replies, num_fallbacks } in exposures {
            let texts = [id, name, submission_id, key_name, user].map(|it| text(&it).into());
            insert.values_panic(texts.into_iter().chain([num_replies, num_fallbacks].map(|it| i64::from(it).into())));
        }
        let sum = |column| (column, Expr::col(("exposures", column)).add(Expr::col(("excluded", column))));
        insert.on_conflict(OnConflict::column("id").values(["replies", "fallbacks"].map(sum)).to_owned());
        self.database.execute(&insert).await.map(drop)
    }

    /// Returns an exposure's submission, key name and user.
    pub async fn exposure(&self, id: &str) -> Result<Option<(String, String, String)>, DbErr> {
        let mut query = Query::select();
        query.columns(["submission_id", "voter_key", "voter_user"]).from("exposures").and_where(Expr::col("id").eq(id));
        self.database.query_one(&query).await?.map(|row| row.try_get_many_by_index()).transpose()
    }

    pub async fn add_signal(&self, reply: &ReplyId, signal: Signal) -> Result<(), DbErr> {
        let change = |signal: Signal, by: i64| {
            let (mut update, column) = (Query::update(), count_of(signal));
            update.table("exposures").value(column, Expr::col(column).add(by));
            update.and_where(Expr::col("id").eq(&reply.exposure_id)).take()
        };
        // Both thumbs are of one kind, so that one replaces the other.
        let kind = if signal == Signal::ThumbDown { Signal::ThumbUp } else { signal } as i32;
        let mut earlier = Query::delete();
        earlier.from_table("signals").and_where(Expr::col("reply_id").eq(&reply.digits));
        earlier.and_where(Expr::col("kind").eq(kind)).returning_col("signal");
        let mut insert = Query::insert();
        insert.into_table("signals").columns(["reply_id", "kind", "signal", "made_at"]);
        insert.values_panic([(&reply.digits).into(), kind.into(), (signal as i32).into(), reply.made_at_millis.into()]);

        let transaction = alone(&self.database, &format!("signals {}", reply.exposure_id)).await?;
        for row in transaction.query_all(&earlier).await? {
            transaction.execute(&change(row.try_get_by_index::<i32>(0)?.try_into().unwrap_or_default(), -1)).await?;
        }
        transaction.execute(&insert).await?;
        transaction.execute(&change(signal, 1)).await?;
        transaction.commit().await
    }

    /// An empty `submission_id` or `name` matches any. The rows of one submission come together.
    pub async fn user_signals(&self, submission_id: &str, name: &str) -> Result<Vec<UserSignals>, DbErr> {
        const WHO: [&str; 3] = ["submission_id", "voter_key", "voter_user"];
        let given = |column, value: &str| (!value.is_empty()).then(|| Expr::col(column).eq(text(value)));
        let mut query = Query::select();
        query.from("exposures").columns(WHO).group_by_columns(WHO).order_by("submission_id", sea_orm::Order::Asc);
        query.cond_where(
            Condition::all().add_option(given("submission_id", submission_id)).add_option(given("name", name)),
        );
        for column in COUNTS {
            query.expr_as(Func::sum(Expr::col(column)).cast_as("BIGINT"), column);
        }
        self.database.query_all(&query).await?.iter().map(|row| UserSignals::from_query_result(row, "")).collect()
    }

    pub async fn clear_signals(&self, made_before: i64) -> Result<(), DbErr> {
        let mut delete = Query::delete();
        self.database
            .execute(delete.from_table("signals").and_where(Expr::col("made_at").lt(made_before)))
            .await
            .map(drop)
    }
}
