//! The table of routes. Adding one also describes it in `/openapi.json`, by the types that its handler
//! reads and writes, so the two cannot drift apart.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::handler::Handler;
use axum::http::header;
use axum::routing::{MethodRouter, delete, get, post};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::Api;
use super::body::ModelField;
use super::error::ApiError;
use super::generate::{Route, StreamField, generate};
use super::guard::is_open;
use crate::request::format::FormatFields;
use crate::request::{Options, SharedFields};

const JSON: &str = "application/json";

#[derive(Default)]
pub struct Routes {
    router: Router<Arc<Api>>,
    paths: Map<String, Value>,
    schemas: Map<String, Value>,
}

/// A body is read by several types, each taking its own fields. This gives the schema of one.
pub type Fields = fn(&mut Routes) -> Value;

/// The fields of `T`. It also takes note of the schemas that they refer to.
pub fn of<T: ToSchema>(routes: &mut Routes) -> Value {
    let mut used = Vec::new();
    T::schemas(&mut used);
    routes.schemas.extend(used.into_iter().map(|(name, schema)| (name, json!(schema))));
    json!(T::schema())
}

impl Routes {
    pub fn generate<R: Route>(&mut self, path: &'static str, summary: &str) {
        let shared =
            [of::<ModelField>, of::<StreamField>, of::<Options>, of::<SharedFields>, of::<FormatFields>];
        self.post::<R::Whole, _>(path, summary, &[R::FIELDS, &shared].concat(), generate::<R>);
        self.paths[path]["post"]["responses"]["200"]["content"]["text/event-stream"] = json!({});
    }

    pub fn post<Out: ToSchema, T: 'static>(
        &mut self,
        path: &'static str,
        summary: &str,
        body: &[Fields],
        handler: impl Handler<T, Arc<Api>>,
    ) {
        let content = json!({JSON: {"schema": self.reference::<Out>()}});
        let parts: Vec<_> = body.iter().map(|fields| fields(self)).collect();
        let operation = self.add(path, "post", summary, content, post(handler));
        if !parts.is_empty() {
            let properties: Map<_, _> = parts
                .iter()
                .filter_map(|part| part["properties"].as_object())
                .flatten()
                .map(|(name, schema)| (name.clone(), schema.clone()))
                .collect();
            let required: Vec<_> =
                parts.iter().filter_map(|part| part["required"].as_array()).flatten().collect();
            let schema = json!({"type": "object", "properties": properties, "required": required});
            operation["requestBody"] = json!({"required": true, "content": {JSON: {"schema": schema}}});
        }
    }

    pub fn post_for_text<T: 'static>(
        &mut self,
        path: &'static str,
        summary: &str,
        body: &[Fields],
        handler: impl Handler<T, Arc<Api>>,
    ) {
        self.post::<ApiError, T>(path, summary, body, handler);
        self.paths[path]["post"]["responses"]["200"]["content"] = json!({"text/plain": {}});
    }

    /// Describes an argument in the query of a POST route that has been added.
    pub fn query(&mut self, path: &str, name: &str, values: &[&str]) {
        let operation = &mut self.paths[path]["post"];
        let mut parameters = operation["parameters"].as_array().cloned().unwrap_or_default();
        parameters.push(json!({"name": name, "in": "query", "schema": {"type": "string", "enum": values}}));
        operation["parameters"] = parameters.into();
    }

    pub fn get<Out: ToSchema, T: 'static>(
        &mut self,
        path: &'static str,
        summary: &str,
        handler: impl Handler<T, Arc<Api>>,
    ) {
        let content = json!({JSON: {"schema": self.reference::<Out>()}});
        self.add(path, "get", summary, content, get(handler));
    }

    pub fn delete<Out: ToSchema, T: 'static>(
        &mut self,
        path: &'static str,
        summary: &str,
        handler: impl Handler<T, Arc<Api>>,
    ) {
        let content = json!({JSON: {"schema": self.reference::<Out>()}});
        self.add(path, "delete", summary, content, delete(handler));
    }

    pub fn get_text<T: 'static>(
        &mut self,
        path: &'static str,
        summary: &str,
        kind: &str,
        handler: impl Handler<T, Arc<Api>>,
    ) {
        self.add(path, "get", summary, json!({kind: {}}), get(handler));
    }

    /// Leaves routes out of the document, since all they can do is to name the flag that they need.
    pub fn conceal(&mut self, paths: &[&str]) {
        self.paths.retain(|path, _| !paths.contains(&path.as_str()));
    }

    pub fn finish(self) -> Router<Arc<Api>> {
        let keys = json!({
            "bearer": {"type": "http", "scheme": "bearer"},
            "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        });
        let document = json!({
            "openapi": "3.1.0",
            "info": {"title": "pypto-serving", "version": env!("CARGO_PKG_VERSION")},
            "paths": self.paths,
            "components": {"schemas": self.schemas, "securitySchemes": keys},
        });
        let document = ([(header::CONTENT_TYPE, JSON)], Bytes::from(document.to_string()));
        self.router.route("/openapi.json", get(document))
    }

    /// Returns the operation.
    fn add(
        &mut self,
        path: &str,
        method: &str,
        summary: &str,
        content: Value,
        route: MethodRouter<Arc<Api>>,
    ) -> &mut Value {
        self.router = std::mem::take(&mut self.router).route(path, route);
        let responses = json!({"200": {"description": summary, "content": content}});
        let mut operation = json!({"summary": summary, "responses": responses});
        if let Some((_, name)) = path.trim_end_matches('}').split_once('{') {
            let name = name.trim_start_matches('*');
            operation["parameters"] =
                json!([{"name": name, "in": "path", "required": true, "schema": {"type": "string"}}]);
        }
        if !is_open(path) {
            // The key is needed only if the server has one.
            operation["security"] = json!([{}, {"bearer": []}, {"x-api-key": []}]);
            let content = json!({JSON: {"schema": self.reference::<ApiError>()}});
            operation["responses"]["default"] = json!({"description": "An error", "content": content});
        }
        let operations = self.paths.entry(path.replace('*', "")).or_insert(json!({}));
        operations[method] = operation;
        &mut operations[method]
    }

    fn reference<T: ToSchema>(&mut self) -> Value {
        let schema = of::<T>(self);
        self.schemas.insert(T::name().into(), schema);
        json!({"$ref": format!("#/components/schemas/{}", T::name())})
    }
}
