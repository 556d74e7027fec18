//! The deployments that should exist.

use gauntlet_db::Location;
use gauntlet_proto::v1::DeploymentSpec;
use prost::Message;
use sea_orm::sea_query::{Expr, OnConflict};
use sea_orm::{
    ColumnTrait, DatabaseConnection, DbErr, EntityTrait, IntoActiveModel, QueryFilter, QueryOrder, QuerySelect,
};

use self::entity::{Column, Entity};

mod entity {
    use sea_orm::entity::prelude::*;

    #[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
    #[sea_orm(table_name = "deployments")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub id: String,
        /// An encoded `DeploymentSpec`.
        pub spec: Vec<u8>,
        pub traceparent: String,
        pub expires_at: Option<i64>,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}

mod migrations {
    use sea_orm_migration::prelude::*;
    use sea_orm_migration::schema::*;

    pub struct Migrator;

    impl MigratorTrait for Migrator {
        fn migrations() -> Vec<Box<dyn MigrationTrait>> {
            vec![Box::new(V1)]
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
}

#[derive(Clone, Debug)]
pub struct Desired {
    pub id: String,
    pub spec: DeploymentSpec,
    pub traceparent: String,
}

impl TryFrom<entity::Model> for Desired {
    type Error = DbErr;

    fn try_from(row: entity::Model) -> Result<Self, DbErr> {
        Ok(Self { spec: gauntlet_db::decode(&row.spec)?, id: row.id, traceparent: row.traceparent })
    }
}

pub struct Store(DatabaseConnection);

impl Store {
    pub async fn open(location: &Location) -> Result<Self, DbErr> {
        Ok(Self(gauntlet_db::open::<migrations::Migrator>(location, "deployer").await?))
    }

    /// Adds the deployment or renews its lifetime. False if its id is taken by another spec.
    pub async fn put(&self, desired: &Desired, expires_at: Option<i64>) -> Result<bool, DbErr> {
        let (id, spec) = (desired.id.clone(), desired.spec.encode_to_vec());
        let row =
            entity::Model { id: id.clone(), spec: spec.clone(), traceparent: desired.traceparent.clone(), expires_at };
        let keep_existing = OnConflict::column(Column::Id).do_nothing().to_owned();
        Entity::insert(row.into_active_model()).on_conflict(keep_existing).exec_without_returning(&self.0).await?;
        let renew = Entity::update_many().col_expr(Column::ExpiresAt, Expr::value(expires_at));
        Ok(renew.filter(Column::Id.eq(id)).filter(Column::Spec.eq(spec)).exec(&self.0).await?.rows_affected == 1)
    }

    pub async fn get(&self, id: &str) -> Result<Option<Desired>, DbErr> {
        Entity::find_by_id(id).one(&self.0).await?.map(Desired::try_from).transpose()
    }

    pub async fn list(&self, after: &str, limit: Option<u64>) -> Result<Vec<Desired>, DbErr> {
        let rows =
            Entity::find().filter(Column::Id.gt(after)).order_by_asc(Column::Id).limit(limit).all(&self.0).await?;
        rows.into_iter().map(Desired::try_from).collect()
    }

    pub async fn delete(&self, id: &str) -> Result<(), DbErr> {
        Entity::delete_by_id(id).exec(&self.0).await.map(drop)
    }

    pub async fn delete_expired(&self, now: i64) -> Result<(), DbErr> {
        Entity::delete_many().filter(Column::ExpiresAt.lte(now)).exec(&self.0).await.map(drop)
    }
}
