use sea_orm_migration::prelude::*;
use sea_orm_migration::schema::*;

pub struct Migrator;

impl MigratorTrait for Migrator {
    fn migrations() -> Vec<Box<dyn MigrationTrait>> {
        vec![Box::new(V1), Box::new(V2), Box::new(V3), Box::new(V4)]
    }

    fn migration_table_name() -> DynIden {
        "intake_migrations".into_iden()
    }
}

struct V1;

impl MigrationName for V1 {
    fn name(&self) -> &str {
        "v1_submissions"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V1 {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        create_records(manager, "submissions").await
    }
}

async fn create_records(manager: &SchemaManager<'_>, name: &'static str) -> Result<(), DbErr> {
    let mut table = Table::create();
    table.table(name).if_not_exists().col(big_pk_auto("sequence"));
    table.col(string_uniq("id")).col(string("name")).col(string_null("request_id").unique_key());
    table.col(integer("status")).col(blob("submission")).col(string("traceparent"));
    table.col(big_integer("revision")).col(big_integer_null("due_at")).col(big_integer_null("lease"));
    manager.create_table(table).await?;
    for column in ["name", "status", "due_at"] {
        let mut index = Index::create();
        index.name(format!("{name}_by_{column}")).if_not_exists().table(name).col(column);
        manager.create_index(index).await?;
    }
    Ok(())
}

struct V2;

impl MigrationName for V2 {
    fn name(&self) -> &str {
        "v2_changes"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V2 {
    fn use_transaction(&self) -> Option<bool> {
        Some(true)
    }

    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        number_changes(manager, "submissions").await
    }
}

async fn number_changes(manager: &SchemaManager<'_>, name: &'static str) -> Result<(), DbErr> {
    manager.alter_table(Table::alter().table(name).add_column(big_integer("changed").default(0)).take()).await?;
    manager.execute(Query::update().table(name).value("changed", Expr::col("sequence")).to_owned()).await?;
    manager.create_index(Index::create().name(format!("{name}_by_changed")).table(name).col("changed").take()).await
}

struct V3;

impl MigrationName for V3 {
    fn name(&self) -> &str {
        "v3_campaigns"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V3 {
    fn use_transaction(&self) -> Option<bool> {
        Some(true)
    }

    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        for name in ["campaigns", "entries", "rounds"] {
            create_records(manager, name).await?;
            number_changes(manager, name).await?;
        }
        Ok(())
    }
}

struct V4;

impl MigrationName for V4 {
    fn name(&self) -> &str {
        "v4_answers"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V4 {
    fn use_transaction(&self) -> Option<bool> {
        Some(true)
    }

    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        let mut answers = Table::create();
        answers.table("answers").col(big_pk_auto("sequence")).col(string("submission_id"));
        answers.col(string("conversation_id")).col(blob("answer"));
        manager.create_table(answers).await?;
        let mut once = Index::create();
        once.name("answers_once").table("answers").col("submission_id").col("conversation_id").unique();
        manager.create_index(once).await?;

        let mut checks = Table::create();
        checks.table("safety_checks").col(big_pk_auto("sequence")).col(string("scorer")).col(blob("figures"));
        manager.create_table(checks).await
    }
}
