use sea_orm_migration::prelude::*;
use sea_orm_migration::schema::*;

pub struct Migrator;

impl MigratorTrait for Migrator {
    fn migrations() -> Vec<Box<dyn MigrationTrait>> {
        vec![Box::new(V1), Box::new(V2)]
    }

    fn migration_table_name() -> DynIden {
        "ranking_migrations".into_iden()
    }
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

        let mut turn = Table::create();
        turn.table("judge_turn")
            .col(integer("id").primary_key())
            .col(big_integer("holder"))
            .col(big_integer("ends_at"));
        manager.create_table(turn).await?;
        let mut free = Query::insert();
        free.into_table("judge_turn").columns(["id", "holder", "ends_at"]).values_panic([1, 0, 0].map(Expr::val));
        manager.execute(free).await?;

        let mut open = Index::create();
        open.name("human_battles_by_outcome").table("human_battles").col("outcome").col("created_at");
        manager.create_index(open).await
    }
}
