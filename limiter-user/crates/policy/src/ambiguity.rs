//! Finds sizes such as "512 kbytes", which a policy counts in 1000s and nftables in 1024s.
//!
//! They are valid, so they are reported separately and never stop a policy from loading.

use toml::de::DeTable;

use crate::{
    Bundle, Error, Mistake, RuleName,
    error::Source,
    rate::nftables_remedy,
    table::{Field, Table},
    text::{BOM, quoted},
};

/// The keys of a limit, and of its `adaptive` table, that can hold an amount of bytes.
const SIZE_KEYS: [&str; 5] = ["rate", "burst", "quota", "fallback", "floor"];

impl Bundle {
    /// Returns each size that is spelled as in nftables, with the name of its rule.
    pub fn ambiguous_sizes(&self) -> Vec<(RuleName, Error)> {
        let source = Source { name: &self.file_name, text: self.text.trim_start_matches(BOM) };
        let Ok(document) = DeTable::parse(source.text) else { return Vec::new() };
        let limits = Table::root(source, document.get_ref()).get("limit");
        let limits = limits.and_then(|field| field.items().ok()).unwrap_or_default();
        let mut found = Vec::new();
        for rule in limits.into_iter().filter_map(Field::as_table) {
            let Ok(Some(name)) = rule.read("name", |it| it.parse(str::parse::<RuleName>)) else {
                continue;
            };
            let adaptive = rule.get("adaptive").and_then(Field::as_table);
            let fields = rule.fields().into_iter().chain(adaptive.iter().flat_map(Table::fields));
            let sizes = fields.filter(|field| SIZE_KEYS.contains(&field.key()));
            found.extend(sizes.filter_map(|it| Some((name.clone(), it.parse(check).err()?))));
        }
        found
    }
}

fn check(size: &str) -> Result<(), Mistake> {
    let Some(remedy) = nftables_remedy(size) else { return Ok(()) };
    let message = format!("{} is counted in 1000s here, but in 1024s by nftables", quoted(size));
    Err(Mistake::new(message, remedy))
}
