pub mod deployment {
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
        /// An encoded `Scaling`.
        pub scaling: Option<Vec<u8>>,
        pub wakes: i64,
        /// Set when the deployment is deleted. The row stays until its replicas have stopped.
        pub ending: bool,
        /// The lease of the deployer copy that supervises it.
        pub lease: Option<String>,
        pub wanted: i32,
        /// An encoded `Deployment`, with only what its supervisor sees of the replicas.
        pub observed: Option<Vec<u8>>,
        /// For a member of a pool, the pool's id. Such a row has no lease: whoever holds the pool looks after it.
        pub pool: Option<String>,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}

pub mod lease {
    use sea_orm::entity::prelude::*;

    #[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
    #[sea_orm(table_name = "deployer_leases")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub id: String,
        pub renewals: i64,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}

pub mod hardware_lease {
    use sea_orm::entity::prelude::*;

    #[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
    #[sea_orm(table_name = "hardware_leases")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub machine: String,
        pub holder: String,
        pub ends_at: i64,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}
