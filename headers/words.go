package headers

import "time"

const (
	day   = 24 * time.Hour
	week  = 7 * day
	month = 30 * day
	year  = 365 * day
)

const unitRequests = "requests"

// A kind is the part that a word plays in a header name.
type kind uint8

const (
	unknownWord   kind = iota // a vendor before "ratelimit", a budget's name after it
	fillerWord                // means nothing
	prefixWord                // "x", which tells two sets of headers apart but names neither
	rateLimitWord             // the header is surely about rate limits
	rateWord                  // "rate", which "limit" may follow
	limitWord                 // "limit"
	quotaWord                 // like "limit", but yields to any other role
	roleWord                  // says what the value is
	retryWord                 // "retry"
	afterWord                 // the value is a delay
	atWord                    // the value is a time
	requestsWord              // spells out the default unit
	unitWord                  // what is counted
	flavorWord                // goes before a unit: "input" tokens
	scopeWord                 // names a budget wherever it stands
	windowWord                // the period that is counted
	scaleWord                 // the unit of a time value
	foreignWord               // limits something other than a rate
	vetoWord                  // the header binds nobody
)

// A word is an entry of the vocabulary.
type word struct {
	kind kind
	role role          // of a roleWord
	span time.Duration // of a windowWord or scaleWord
}

// lookup is the vocabulary. It is a switch because that is several times
// faster than a map.
func lookup(w string) word {
	switch w {
	case "x":
		return word{kind: prefixWord}
	case "ratelimit", "ratelimits", "ratelimiter", "ratelimiting":
		return word{kind: rateLimitWord}
	case "rate", "throttle", "throttling":
		return word{kind: rateWord}
	case "limit", "limits":
		return word{kind: limitWord}
	case "quota":
		return word{kind: quotaWord}

	case "max", "maximum", "total", "lim", "capacity", "allowed":
		return word{kind: roleWord, role: roleLimit}
	case "remaining", "remain", "remains", "rem", "left", "available":
		return word{kind: roleWord, role: roleRemaining}
	case "used", "usage", "count", "observed", "consumed":
		return word{kind: roleWord, role: roleUsed}
	case "reset", "resets":
		return word{kind: roleWord, role: roleReset}
	case "ttl", "expires", "expiry":
		return word{kind: roleWord, role: roleResetAgain}
	case "window", "period", "interval":
		return word{kind: roleWord, role: roleWindow}
	case "fillrate":
		return word{kind: roleWord, role: roleRefill}
	case "policy":
		return word{kind: roleWord, role: rolePolicy}
	case "name", "resource", "bucket":
		return word{kind: roleWord, role: roleLabel}
	case "should":
		return word{kind: roleWord, role: roleShouldRetry}
	case "retry":
		return word{kind: retryWord}
	case "after", "in":
		return word{kind: afterWord}
	case "at", "time", "timestamp", "date", "epoch":
		return word{kind: atWord}

	case "request", "requests", "req", "call", "calls":
		return word{kind: requestsWord}
	case "tokens", "points", "credits", "complexity", "cost", "weight", "units", "bytes", "characters", "order", "orders":
		return word{kind: unitWord}
	case "input", "output", "prompt", "completion", "concurrent", "concurrency":
		return word{kind: flavorWord}
	case "app", "application", "user", "method", "endpoint", "route", "account", "org", "organization",
		"tenant", "project", "client", "ip", "global", "read", "write", "search", "burst":
		return word{kind: scopeWord}

	case "second", "secondly":
		return word{kind: windowWord, span: time.Second}
	case "min", "minute", "minutely":
		return word{kind: windowWord, span: time.Minute}
	case "hr", "hour", "hourly":
		return word{kind: windowWord, span: time.Hour}
	case "day", "daily":
		return word{kind: windowWord, span: day}
	case "week", "weekly":
		return word{kind: windowWord, span: week}
	case "month", "monthly":
		return word{kind: windowWord, span: month}
	case "year", "yearly":
		return word{kind: windowWord, span: year}
	case "ms", "msec", "millis", "milliseconds":
		return word{kind: scaleWord, span: time.Millisecond}
	case "sec", "secs", "seconds":
		return word{kind: scaleWord, span: time.Second}
	case "mins", "minutes":
		return word{kind: scaleWord, span: time.Minute}
	case "hours":
		return word{kind: scaleWord, span: time.Hour}
	case "days":
		return word{kind: scaleWord, span: day}

	case "api", "per", "info", "next", "until":
		return word{kind: fillerWord}
	case "page", "pagination", "size", "storage", "disk":
		return word{kind: foreignWord}
	case "beta":
		return word{kind: vetoWord}
	}
	return word{}
}

// timeUnit returns the length of a unit of time, or zero. It also knows the
// single letters, which mean something only after a number.
func timeUnit(w string) time.Duration {
	switch w {
	case "s":
		return time.Second
	case "m":
		return time.Minute
	case "h":
		return time.Hour
	case "d":
		return day
	}
	return lookup(w).span
}
