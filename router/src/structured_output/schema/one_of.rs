//! Turns `oneOf` into `anyOf`, which means the same once no value can match two branches.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use serde_json::{Map, Value, json};

use super::parts::{Location, TYPES, declared_types, property, required, resolve, target, type_of, values};

/// How many levels of properties are searched for a difference between two objects.
const DEPTH: usize = 2;
/// The most parts and values that are looked at for one schema. A tagged union of 500 objects takes a fifth.
const MAX_STEPS: usize = 2_000_000;

pub fn rewrite(root: &mut Value, locations: &[Location], exact: bool) -> Result<(), String> {
    let steps = StepBudget(Cell::new(MAX_STEPS));
    for location in locations {
        let Some(branches) = root.pointer(&location.pointer).and_then(|schema| schema["oneOf"].as_array())
        else {
            continue;
        };
        let pointers: Vec<_> =
            (0..branches.len()).map(|index| format!("{}/oneOf/{index}", location.pointer)).collect();
        if exact {
            separate(root, &pointers, &steps).map_err(|problem| location.error(problem))?;
        }
        let schema =
            root.pointer_mut(&location.pointer).and_then(Value::as_object_mut).expect("it has `oneOf`");
        if !schema.contains_key("anyOf") {
            let branches = schema.shift_remove("oneOf").unwrap_or_default();
            schema.insert("anyOf".into(), branches);
        }
    }
    Ok(())
}

type Outcome<T> = Result<T, &'static str>;

/// The number of steps that the comparison may still take.
struct StepBudget(Cell<usize>);

impl StepBudget {
    fn spend(&self, steps: usize) -> Outcome<()> {
        let left = self.0.get().checked_sub(steps);
        left.map(|left| self.0.set(left))
            .ok_or("its `oneOf` has too many branches to tell apart; use `anyOf`")
    }
}

fn separate(root: &mut Value, pointers: &[String], steps: &StepBudget) -> Outcome<()> {
    let are_apart = |root: &Value| Comparison { root, steps, covers: HashMap::new() }.are_apart(pointers);
    if !are_apart(root)? {
        require_tags(root, pointers, steps)?;
        if !are_apart(root)? {
            return Err("a value could match several branches of its `oneOf`; use `anyOf`");
        }
    }
    Ok(())
}

/// All that a schema admits, or more, with its unions taken apart.
#[derive(Default)]
struct Cover<'a> {
    values: HashSet<&'a Value>,
    types_of_values: BTreeSet<&'a str>,
    /// The branches that list no values, each with its types.
    open: Vec<(&'a Value, BTreeSet<&'a str>)>,
}

struct Comparison<'a> {
    root: &'a Value,
    steps: &'a StepBudget,
    /// The cover of each schema, by the schema's address.
    covers: HashMap<*const Value, Rc<Cover<'a>>>,
}

impl<'a> Comparison<'a> {
    fn are_apart(&mut self, pointers: &[String]) -> Outcome<bool> {
        let mut earlier = Vec::<Rc<Cover>>::new();
        for branch in pointers.iter().filter_map(|pointer| self.root.pointer(pointer)) {
            let cover = self.cover(branch)?;
            for other in &earlier {
                if !self.differ(&cover, other, DEPTH)? {
                    return Ok(false);
                }
            }
            earlier.push(cover);
        }
        Ok(true)
    }

    fn cover(&mut self, part: &'a Value) -> Outcome<Rc<Cover<'a>>> {
        if let Some(cover) = self.covers.get(&std::ptr::from_ref(part)) {
            return Ok(Rc::clone(cover));
        }
        let mut cover = Cover::default();
        let mut seen = HashSet::new();
        let mut stack = vec![part];
        while let Some(schema) = stack.pop().map(|schema| resolve(self.root, schema)) {
            self.steps.spend(1)?;
            if *schema == false || !seen.insert(std::ptr::from_ref(schema)) {
                continue;
            }
            let declared = declared_types(schema);
            let inner = target(self.root, schema).map(|(_, target)| target).or(schema["allOf"].get(0));
            if let Some(values) = values(schema) {
                self.steps.spend(values.len())?;
                cover.values.extend(values);
                cover.types_of_values.extend(values.iter().map(|value| -> &str { type_of(value) }));
            } else if let Some(branches) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
                stack.extend(branches);
            } else if let Some(inner) = inner.filter(|_| declared.is_empty()) {
                stack.push(inner);
            } else {
                let is_allowed = |kind: &&str| {
                    declared.is_empty()
                        || declared.contains(kind)
                        || *kind == "number" && declared.contains(&"integer")
                };
                cover.open.push((schema, TYPES.into_iter().filter(is_allowed).collect()));
            }
        }
        Ok(Rc::clone(self.covers.entry(part).or_insert(cover.into())))
    }

    /// Returns whether it is certain that no value is in both covers.
    fn differ(&mut self, one: &Cover<'a>, other: &Cover<'a>, depth: usize) -> Outcome<bool> {
        self.steps
            .spend(1 + one.values.len().min(other.values.len()) / 2 + one.open.len() * other.open.len())?;
        let has_values_of = |cover: &Cover, other: &Cover| {
            !cover.values.is_empty()
                && other.open.iter().any(|(_, types)| !types.is_disjoint(&cover.types_of_values))
        };
        if !one.values.is_disjoint(&other.values) || has_values_of(one, other) || has_values_of(other, one) {
            return Ok(false);
        }
        for (ours, our_types) in &one.open {
            for (theirs, their_types) in &other.open {
                for &kind in our_types.intersection(their_types) {
                    if kind != "object"
                        || depth == 0
                        || !self.differ_in_a_property(ours, theirs, depth - 1)?
                    {
                        return Ok(false);
                    }
                }
            }
        }
        Ok(true)
    }

    fn differ_in_a_property(&mut self, one: &'a Value, other: &'a Value, depth: usize) -> Outcome<bool> {
        for name in required(one).chain(required(other)) {
            let ours = self.cover(property(one, name))?;
            let theirs = self.cover(property(other, name))?;
            if self.differ(&ours, &theirs, depth)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Makes each branch's tags required, which narrows the union. pydantic leaves a tag out of `required` if it has a
/// default.
fn require_tags(root: &mut Value, pointers: &[String], steps: &StepBudget) -> Outcome<()> {
    for pointer in pointers {
        let Some(branch) = root.pointer(pointer) else { continue };
        let (pointer, object) = target(root, branch).unwrap_or((pointer, branch));
        let known: HashSet<_> = required(object).collect();
        steps.spend(known.len() + object["properties"].as_object().map_or(0, Map::len))?;
        let properties = object["properties"].as_object().into_iter().flatten();
        let tags = properties.filter(|(_, schema)| values(resolve(root, schema)).is_some());
        let tags = tags.map(|(name, _)| name.as_str()).filter(|name| !known.contains(name));
        let pointer = pointer.to_owned();
        let names = json!(required(object).chain(tags).collect::<Vec<_>>());
        if let Some(Value::Object(object)) = root.pointer_mut(&pointer) {
            object.insert("required".into(), names);
        }
    }
    Ok(())
}
