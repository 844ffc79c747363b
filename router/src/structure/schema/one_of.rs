//! Turns `oneOf` into `anyOf`, which means the same once no value can match two branches.

use serde_json::{Map, Value, json};

use super::parts::{Place, required, resolve, target, types, values};

/// How many levels of properties are searched for a difference between two objects.
const DEPTH: usize = 2;

pub fn rewrite(root: &mut Value, place: &Place, exact: bool) -> Result<(), String> {
    let Some(count) =
        root.pointer(&place.pointer).and_then(|schema| schema["oneOf"].as_array()).map(Vec::len)
    else {
        return Ok(());
    };
    let pointers: Vec<_> = (0..count).map(|index| format!("{}/oneOf/{index}", place.pointer)).collect();
    if exact && !are_apart(root, &pointers) {
        require_tags(root, &pointers);
        if !are_apart(root, &pointers) {
            return Err(place.error("a value could match several branches of its `oneOf`; use `anyOf`"));
        }
    }
    let schema = root.pointer_mut(&place.pointer).and_then(Value::as_object_mut).expect("it has `oneOf`");
    if !schema.contains_key("anyOf") {
        let branches = schema.shift_remove("oneOf").unwrap_or_default();
        schema.insert("anyOf".into(), branches);
    }
    Ok(())
}

fn are_apart(root: &Value, pointers: &[String]) -> bool {
    let branches: Vec<_> = pointers.iter().filter_map(|pointer| root.pointer(pointer)).collect();
    (0..branches.len())
        .all(|index| branches[..index].iter().all(|other| differ(root, branches[index], other, DEPTH)))
}

/// Whether it is certain that no value matches both schemas.
fn differ(root: &Value, one: &Value, other: &Value, depth: usize) -> bool {
    let (one, other) = (resolve(root, one), resolve(root, other));
    if *one == false || *other == false {
        return true;
    }
    if let (Some(ours), Some(theirs)) = (values(one), values(other)) {
        return !ours.iter().any(|value| theirs.contains(value));
    }
    for (union, single) in [(one, other), (other, one)] {
        if let Some(branches) = union["anyOf"].as_array().or(union["oneOf"].as_array()).filter(|_| depth > 0)
        {
            return branches.iter().all(|branch| differ(root, branch, single, depth - 1));
        }
    }
    let shared = &types(root, one) & &types(root, other);
    let differ_at = |name| differ(root, property(one, name), property(other, name), depth - 1);
    shared
        .iter()
        .all(|&kind| kind == "object" && depth > 0 && required(one).chain(required(other)).any(differ_at))
}

fn property<'a>(object: &'a Value, name: &str) -> &'a Value {
    let unlisted = object.get("additionalProperties").filter(|_| object.get("patternProperties").is_none());
    object["properties"].get(name).or(unlisted).unwrap_or(&Value::Null)
}

/// pydantic leaves a tag out of `required` if it has a default. A union whose tags must be written is narrower.
fn require_tags(root: &mut Value, pointers: &[String]) {
    for pointer in pointers {
        let Some(branch) = root.pointer(pointer) else { continue };
        let (pointer, object) = target(root, branch).unwrap_or((pointer, branch));
        let properties = object["properties"].as_object().into_iter().flat_map(Map::iter);
        let tags = properties.filter(|(_, schema)| values(resolve(root, schema)).is_some());
        let mut names: Vec<_> = required(object).collect();
        names.extend(
            tags.map(|(name, _)| name.as_str()).filter(|name| required(object).all(|known| known != *name)),
        );
        let (pointer, names) = (pointer.to_owned(), json!(names));
        if let Some(Value::Object(object)) = root.pointer_mut(&pointer) {
            object.insert("required".into(), names);
        }
    }
}
