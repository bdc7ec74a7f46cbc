package headers

import (
	"cmp"
	"net/http"
	"strings"
)

// Bounds on what is read from one reply.
const (
	maxNameLen  = 96       // bytes in a header name
	maxValueLen = 2 << 10  // bytes in a header line
	maxLabelLen = 128      // bytes in a budget's name or unit
	maxBodyLen  = 16 << 10 // bytes of the body
	maxFields   = 32       // headers that may concern rate limits
	maxMembers  = 32       // lines in a header, and list members in a line
	maxDrafts   = 24       // budgets before duplicates are merged
	maxBudgets  = 16
)

// A field is one entry of a header map.
type field struct {
	key   string
	lines []string
}

// A selection is the part of a header map that deserves a closer look.
type selection struct {
	fields [maxFields]field // the first n, sorted, so map order never shows
	n      int
	date   string
	cached bool
}

// scan is the only code that sees every header of every reply.
func (s *selection) scan(h http.Header) {
	for key, lines := range h {
		if len(lines) == 0 || len(key) > maxNameLen || isEveryday(key) {
			continue
		}
		lines = lines[:min(len(lines), maxMembers)]
		switch {
		case is(key, "date"):
			s.date = max(s.date, lines[0]) // any choice that ignores map order will do
		case !is(key, "age") && !stems.foundIn(key):
		case is(key, "age") || hasSuffix(key, "cache") || hasSuffix(key, "cache-status"):
			s.cached = s.cached || marksCacheHit(key, lines)
		default:
			s.insert(field{key, lines})
		}
	}
}

// isEveryday spares the commonest headers the search for stems.
func isEveryday(key string) bool {
	switch key {
	case "Access-Control-Allow-Credentials", "Access-Control-Allow-Origin", "Access-Control-Expose-Headers",
		"Cache-Control", "Connection", "Content-Encoding", "Content-Length", "Content-Security-Policy",
		"Content-Type", "Last-Modified", "Referrer-Policy", "Server", "Set-Cookie",
		"Strict-Transport-Security", "X-Content-Type-Options", "X-Frame-Options", "X-Request-Id":
		return true
	}
	return false
}

// insert keeps the first maxFields fields in sorted order.
func (s *selection) insert(f field) {
	i := s.n
	for i > 0 && compareKeys(f.key, s.fields[i-1].key) < 0 {
		i--
	}
	if i < maxFields {
		s.n = min(s.n+1, maxFields)
		copy(s.fields[i+1:s.n], s.fields[i:])
		s.fields[i] = f
	}
}

// compareKeys orders names without regard to case, unless that is all that
// sets them apart.
func compareKeys(a, b string) int {
	for i := range min(len(a), len(b)) {
		if a[i] != b[i] && lower(a[i]) != lower(b[i]) {
			return cmp.Compare(lower(a[i]), lower(b[i]))
		}
	}
	return cmp.Or(cmp.Compare(len(a), len(b)), strings.Compare(a, b))
}

func marksCacheHit(key string, lines []string) bool {
	for _, v := range lines {
		v = clean(v)
		var hit bool
		switch {
		case is(key, "age"):
			age, _ := parseNumber(v)
			hit = age.whole > 0 && !age.negative
		case hasSuffix(key, "from-cache"):
			hit = v != "" && v != "0" && !is(v, "false")
		default:
			hit = hasWord(v, "hit") || is(v, "stale")
		}
		if hit {
			return true
		}
	}
	return false
}

// Every header that we read, other than Date and Age, has one of these in its
// name.
var stems = newStemSet("limit", "retry", "quota", "remain", "left", "used", "usage", "count", "reset", "throttl", "cache")

// A stemSet searches for several words at once, in any case, with one table
// lookup per byte (the shift-and algorithm). Each letter of each word has a
// bit, so there may be 64 letters in all.
type stemSet struct {
	places      [256]uint64 // where a byte occurs in the words
	first, last uint64      // where the words begin and end
}

func newStemSet(words ...string) *stemSet {
	s := new(stemSet)
	bit := uint64(1)
	for _, w := range words {
		s.first |= bit
		s.last |= bit << (len(w) - 1)
		for _, c := range []byte(w) {
			s.places[c] |= bit
			s.places[c-'a'+'A'] |= bit
			bit <<= 1
		}
	}
	return s
}

func (s *stemSet) foundIn(text string) bool {
	var matching, matched uint64
	for i := range len(text) {
		matching = (matching<<1 | s.first) & s.places[text[i]]
		matched |= matching
	}
	return matched&s.last != 0
}
