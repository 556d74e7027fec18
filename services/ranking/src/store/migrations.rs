use gauntlet_workflow::store::schema::{create_records, number_changes};
use sea_orm_migration::prelude::*;
use sea_orm_migration::schema::*;

pub struct Migrator;

impl MigratorTrait for Migrator {
    fn migrations() -> Vec<Box<dyn MigrationTrait>> {
        vec![Box::new(V1), Box::new(V2), Box::new(V3), Box::new(V4)]
    }

    fn migration_table_name() -> DynIden {
        "ranking_migrations".into_iden()
    }
}

async fn create_lease(manager: &SchemaManager<'_>, name: &'static str) -> Result<(), DbErr> {
    let mut turn = Table::create();
    turn.table(name).col(integer("id").primary_key()).col(big_integer("holder")).col(big_integer("ends_at"));
    manager.create_table(turn).await?;
    let mut free = Query::insert();
    free.into_table(name).columns(["id", "holder", "ends_at"]).values_panic([1, 0, 0].map(Expr::val));
    manager.execute(free).await
}

struct V1;

impl MigrationName for V1 {
    fn name(&self) -> &str {
        "v1_battles"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V1 {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        for name in ["judge_votes", "human_battles", "human_votes"] {
            let mut table = Table::create();
            table.table(name).if_not_exists().col(big_pk_auto("sequence")).col(string_uniq("id"));
            table.col(string("judge")).col(string("conversation_set")).col(integer("conversation"));
            table
                .col(string("left_id"))
                .col(string("right_id"))
                .col(boolean("left_failed"))
                .col(boolean("right_failed"));
            table.col(integer("outcome")).col(boolean("left_out")).col(boolean("has_feedback")).col(blob("style"));
            table.col(big_integer("created_at")).col(blob("battle"));
            manager.create_table(table).await?;
        }
        for name in ["judge_votes", "human_votes"] {
            for column in ["left_id", "right_id"] {
                let mut index = Index::create();
                index.name(format!("{name}_by_{column}")).if_not_exists().table(name).col(column);
                manager.create_index(index).await?;
            }
        }
        let mut checks = Table::create();
        checks
            .table("judge_checks")
            .if_not_exists()
            .col(big_pk_auto("sequence"))
            .col(string("judge"))
            .col(blob("figures"));
        manager.create_table(checks).await
    }
}

struct V2;

impl MigrationName for V2 {
    fn name(&self) -> &str {
        "v2_packs_and_turns"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V2 {
    fn use_transaction(&self) -> Option<bool> {
        Some(true)
    }

    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        let mut packs = Table::create();
        packs.table("battle_packs").col(string("log")).col(big_integer("start")).col(blob("summaries"));
        packs.primary_key(Index::create().col("log").col("start"));
        manager.create_table(packs).await?;

        create_lease(manager, "judge_turn").await?;

        let mut open = Index::create();
        open.name("human_battles_by_outcome").table("human_battles").col("outcome").col("created_at");
        manager.create_index(open).await
    }
}

struct V3;

impl MigrationName for V3 {
    fn name(&self) -> &str {
        "v3_battles_on_stored_answers"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V3 {
    fn use_transaction(&self) -> Option<bool> {
        Some(true)
    }

    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        for name in ["judge_votes", "human_battles", "human_votes"] {
            for mut column in [string("conversation_id").default("").take(), integer("traits").default(0).take()] {
                manager.alter_table(Table::alter().table(name).add_column(&mut column).take()).await?;
            }
        }
        manager
            .execute(Query::delete().from_table("battle_packs").and_where(Expr::col("log").eq("judge_votes")).take())
            .await?;

        let mut scores = Table::create();
        scores.table("judge_scores").col(string("judge")).col(string("submission_id")).col(string("conversation_id"));
        scores
            .col(double("score"))
            .primary_key(Index::create().col("judge").col("submission_id").col("conversation_id"));
        manager.create_table(scores).await?;

        let mut comparisons = Table::create();
        comparisons.table("requested_comparisons").col(string("first_id")).col(string("second_id"));
        comparisons.col(integer("family")).col(big_integer("requested_at"));
        comparisons.primary_key(Index::create().col("first_id").col("second_id").col("family"));
        manager.create_table(comparisons).await?;

        let mut versions = Table::create();
        versions.table("judge_versions").col(big_pk_auto("sequence")).col(string("model")).col(string("revision"));
        versions.index(Index::create().unique().col("model").col("revision"));
        manager.create_table(versions).await
    }
}

struct V4;

impl MigrationName for V4 {
    fn name(&self) -> &str {
        "v4_voters_signals_and_trainings"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V4 {
    fn use_transaction(&self) -> Option<bool> {
        Some(true)
    }

    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        const VOTER: [&str; 3] = ["voter", "voter_key", "voter_user"];
        for name in ["judge_votes", "human_battles", "human_votes"] {
            for column in VOTER {
                manager.alter_table(Table::alter().table(name).add_column(string(column).default("")).take()).await?;
            }
        }
        let mut old_packs = Query::delete();
        old_packs.from_table("battle_packs").and_where(Expr::col("log").is_in(["human_battles", "human_votes"]));
        manager.execute(old_packs).await?;

        manager.create_table(Table::create().table("voter_salt").col(blob("salt")).take()).await?;
        let mut salt = Query::insert();
        salt.into_table("voter_salt").columns(["salt"]).values_panic([Expr::val(rand::random::<[u8; 32]>().to_vec())]);
        manager.execute(salt).await?;

        let mut voidings = Table::create();
        voidings.table("voidings").col(big_pk_auto("sequence")).col(string("voter_key")).col(string("voter_user"));
        manager.create_table(voidings.col(boolean("is_void")).take()).await?;

        let mut opinions = Table::create();
        opinions.table("judge_opinions").col(big_pk_auto("sequence"));
        for column in ["judge", "battle_id", "left_id", "right_id"].into_iter().chain(VOTER) {
            opinions.col(string(column));
        }
        opinions.col(integer("outcome")).col(integer("longer"));
        manager.create_table(opinions.index(Index::create().unique().col("judge").col("battle_id")).take()).await?;
        let mut starts = Table::create();
        starts.table("judge_starts").col(string("judge").primary_key()).col(big_integer("started_at"));
        manager.create_table(starts).await?;
        create_lease(manager, "opinion_turn").await?;

        let mut exposures = Table::create();
        exposures.table("exposures").col(string("id").primary_key());
        for column in ["name", "submission_id", "voter_key", "voter_user"] {
            exposures.col(string(column));
        }
        for column in ["replies", "fallbacks", "retries", "continued", "thumbs_up", "thumbs_down"] {
            exposures.col(big_integer(column).default(0));
        }
        manager.create_table(exposures).await?;
        let mut signals = Table::create();
        signals.table("signals").col(string("reply_id")).col(integer("kind")).col(integer("signal"));
        signals.col(big_integer("made_at")).primary_key(Index::create().col("reply_id").col("kind"));
        manager.create_table(signals).await?;
        for (table, column) in [("exposures", "name"), ("exposures", "submission_id"), ("signals", "made_at")] {
            manager
                .create_index(Index::create().name(format!("{table}_by_{column}")).table(table).col(column).take())
                .await?;
        }

        create_records(manager, "trainings").await?;
        number_changes(manager, "trainings").await
    }
}
