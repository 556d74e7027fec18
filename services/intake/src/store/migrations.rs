use gauntlet_workflow::store::schema::{create_records, number_changes};
use sea_orm_migration::prelude::*;
use sea_orm_migration::schema::*;

pub struct Migrator;

impl MigratorTrait for Migrator {
    fn migrations() -> Vec<Box<dyn MigrationTrait>> {
        vec![Box::new(V1), Box::new(V2), Box::new(V3), Box::new(V4), Box::new(V5)]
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

/// In release e57efac this made the engine track's tables, which the campaigns service now makes or takes over. It
/// stays because stored databases list it.
struct V3;

impl MigrationName for V3 {
    fn name(&self) -> &str {
        "v3_campaigns"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V3 {
    async fn up(&self, _: &SchemaManager) -> Result<(), DbErr> {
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

struct V5;

impl MigrationName for V5 {
    fn name(&self) -> &str {
        "v5_names"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V5 {
    fn use_transaction(&self) -> Option<bool> {
        Some(true)
    }

    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        let mut names = Table::create();
        names.table("names").col(string("id").primary_key()).col(blob("brief")).col(blob("record"));
        manager.create_table(names).await
    }
}
