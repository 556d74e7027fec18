use sea_orm_migration::prelude::*;
use sea_orm_migration::schema::*;

pub struct Migrator;

impl MigratorTrait for Migrator {
    fn migrations() -> Vec<Box<dyn MigrationTrait>> {
        vec![Box::new(V1)]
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
