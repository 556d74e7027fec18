use sea_orm_migration::prelude::*;
use sea_orm_migration::schema::*;

pub struct Migrator;

impl MigratorTrait for Migrator {
    fn migrations() -> Vec<Box<dyn MigrationTrait>> {
        vec![Box::new(V1), Box::new(V2), Box::new(V3), Box::new(V4)]
    }

    fn migration_table_name() -> DynIden {
        "deployer_migrations".into_iden()
    }
}

struct V1;

impl MigrationName for V1 {
    fn name(&self) -> &str {
        "v1_deployments"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V1 {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        let mut table = Table::create();
        table.table("deployments").if_not_exists().col(string("id").primary_key());
        table.col(blob("spec")).col(string("traceparent")).col(big_integer_null("expires_at"));
        manager.create_table(table).await
    }
}

struct V2;

impl MigrationName for V2 {
    fn name(&self) -> &str {
        "v2_leases_and_scaling"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V2 {
    fn use_transaction(&self) -> Option<bool> {
        Some(true)
    }

    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        // SQLite adds one column at a time.
        for column in [
            blob_null("scaling"),
            big_integer("wakes").default(0).take(),
            boolean("ending").default(false).take(),
            string_null("lease"),
            integer("wanted").default(1).take(),
            blob_null("observed"),
        ] {
            manager.alter_table(Table::alter().table("deployments").add_column(column).take()).await?;
        }
        let mut table = Table::create();
        table.table("deployer_leases").col(string("id").primary_key()).col(big_integer("renewals"));
        manager.create_table(table).await
    }
}

struct V3;

impl MigrationName for V3 {
    fn name(&self) -> &str {
        "v3_pools"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V3 {
    fn use_transaction(&self) -> Option<bool> {
        Some(true)
    }

    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        manager.alter_table(Table::alter().table("deployments").add_column(string_null("pool")).take()).await
    }
}

struct V4;

impl MigrationName for V4 {
    fn name(&self) -> &str {
        "v4_hardware_leases"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V4 {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        let mut table = Table::create();
        table.table("hardware_leases").if_not_exists().col(string("machine").primary_key());
        table.col(string("holder")).col(big_integer("ends_at"));
        manager.create_table(table).await
    }
}
