//! Gives each name the shortest spelling that no other has.

use rustc_hash::FxHashMap;

use super::language::Language;
use super::spelling::Spelling;

/// The short form of each of `names`, in their order. Equal names get the same.
pub fn short_names<'a>(names: impl Iterator<Item = (&'a str, Language)> + Clone) -> Vec<String> {
    let mut ladder = Spelling::ladder();
    let shortest = ladder.next().expect("the ladder has rungs");
    let mut rivals = FxHashMap::<String, Vec<(&str, Language)>>::default();
    for (name, language) in names.clone() {
        let group = rivals.entry(shortest.apply(name, language)).or_default();
        if group.iter().all(|&(other, _)| other != name) {
            group.push((name, language));
        }
    }
    let longer: Vec<Spelling> = ladder.collect();
    let mut chosen = FxHashMap::<&str, String>::default();
    for (short, group) in rivals {
        if let [(name, _)] = group[..] {
            chosen.insert(name, short);
            continue;
        }
        for spelling in &longer {
            let mut owners = FxHashMap::<String, Option<&str>>::default();
            for &(name, language) in &group {
                owners.entry(spelling.apply(name, language)).and_modify(|owner| *owner = None).or_insert(Some(name));
            }
            for (spelled, name) in owners.into_iter().filter_map(|(spelled, owner)| Some((spelled, owner?))) {
                chosen.entry(name).or_insert(spelled);
            }
            if group.iter().all(|(name, _)| chosen.contains_key(name)) {
                break;
            }
        }
    }
    names.map(|(name, _)| chosen.get(name).map_or(name, String::as_str).to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_as_much_as_tells_them_apart() {
        let pairs = [
            ("alone<int>::f(int)", "alone::f"),
            ("area(int)", "area(int)"),
            ("area(std::pair<int, int>)", "area(std::pair)"),
            ("list<int, pool<int> >::push(int)", "list::push(int)"),
            ("list<char, pool<char> >::push(node*)", "list<char, pool<…>>::push"),
            ("list<long, pool<long> >::push(node*)", "list<long, pool<…>>::push"),
            ("name[abi:v1]()", "name[abi:v1]()"),
            ("name[abi:v2]()", "name[abi:v2]()"),
            ("area(int)", "area(int)"),
        ];
        assert_eq!(short_names(pairs.iter().map(|&(name, _)| (name, Language::Cpp))), pairs.map(|(_, short)| short));
    }
}
