use sea_orm_migration::prelude::*;
use sea_orm_migration::schema::*;

pub struct Migrator;

impl MigratorTrait for Migrator {
    fn migrations() -> Vec<Box<dyn MigrationTrait>> {
        vec![Box::new(V1)]
    }

    fn migration_table_name() -> DynIden {
        "gateway_migrations".into_iden()
    }
}

struct V1;

impl MigrationName for V1 {
    fn name(&self) -> &str {
        "v1_access"
    }
}

#[async_trait::async_trait]
impl MigrationTrait for V1 {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        let mut keys = Table::create();
        keys.table("api_keys").if_not_exists().col(big_pk_auto("sequence"));
        keys.col(string_uniq("id")).col(string("hash")).col(blob("key"));
        manager.create_table(keys).await?;

        let mut audit = Table::create();
        audit
            .table("audit_entries")
            .if_not_exists()
            .col(big_pk_auto("sequence"))
            .col(string("subject"))
            .col(blob("entry"));
        manager.create_table(audit).await?;
        let mut index = Index::create();
        index.name("audit_entries_by_subject").if_not_exists().table("audit_entries").col("subject");
        manager.create_index(index).await
    }
}
