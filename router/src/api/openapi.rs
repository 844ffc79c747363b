//! The schemas of request bodies in `/openapi.json`. Several types read one body, and each takes its own fields.

use serde_json::{Map, Value, json};
use utoipa::ToSchema;

/// The named schemas of the document.
pub type Schemas = Map<String, Value>;

/// A function that returns the schema of some of a body's fields.
pub type Fields = fn(&mut Schemas) -> Value;

/// Returns the schema of `T`, and adds the schemas that it refers to.
pub fn schema_of<T: ToSchema>(schemas: &mut Schemas) -> Value {
    let mut used = Vec::new();
    T::schemas(&mut used);
    schemas.extend(used.into_iter().map(|(name, schema)| (name, json!(schema))));
    json!(T::schema())
}
