pub mod battle {
    use sea_orm::entity::prelude::*;

    /// A row of any [`Log`](crate::store::Log). The battle is stored as its API message, and the other columns exist
    /// to be searched and counted.
    #[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
    #[sea_orm(table_name = "battles")]
    pub struct Model {
        #[sea_orm(primary_key)]
        pub sequence: i64,
        pub id: String,
        pub judge: String,
        /// Only rows from before `conversation_id` existed have this set.
        pub conversation_set: String,
        pub conversation: i32,
        pub conversation_id: String,
        /// The bits of [`ReplyFlags`](crate::store::ReplyFlags).
        pub traits: i32,
        pub left_id: String,
        pub right_id: String,
        pub left_failed: bool,
        pub right_failed: bool,
        pub outcome: i32,
        pub left_out: bool,
        pub has_feedback: bool,
        /// How the replies' styles differ, as little-endian floats.
        pub style: Vec<u8>,
        pub created_at: i64,
        pub battle: Vec<u8>,
        /// The voter's pseudonym, the name on their key in lower case, and their user id. Each may be empty.
        pub voter: String,
        pub voter_key: String,
        pub voter_user: String,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}

pub mod judge_check {
    use sea_orm::entity::prelude::*;

    #[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
    #[sea_orm(table_name = "judge_checks")]
    pub struct Model {
        #[sea_orm(primary_key)]
        pub sequence: i64,
        pub judge: String,
        pub figures: Vec<u8>,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}

pub mod pack {
    use sea_orm::entity::prelude::*;

    #[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
    #[sea_orm(table_name = "battle_packs")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub log: String,
        /// The pack holds the rows that follow this sequence number.
        #[sea_orm(primary_key, auto_increment = false)]
        pub start: i64,
        pub summaries: Vec<u8>,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}
