package policy

import "strings"

const (
	// MaxBudgets is how many of a server's budgets a partition follows.
	MaxBudgets = 32

	routeDepth = 4    // path segments that tell routes apart
	maxRoutes  = 2048 // entries, past which the routes are learned anew
)

// A Set holds a partition's budgets by their index.
type Set uint32

// A Route is a method and path, as digests of the path's prefixes from the
// root on. The last is the exact route, with the method. A short path repeats
// its longest prefix.
type Route [routeDepth + 2]uint32

// NewRoute digests a request line. Segments with a digit in them are taken
// for identifiers, and all count as the same.
func NewRoute(method, path string) (r Route) {
	h := uint32(2166136261)
	r[0] = h
	for i := 1; i <= routeDepth; i++ {
		h, path = digestSegment(h, strings.TrimPrefix(path, "/"))
		r[i] = h
	}
	r[routeDepth+1] = fnv(fnv(h, " "), method)
	return r
}

// digestSegment continues h with the start of path, and returns the rest.
func digestSegment(h uint32, path string) (uint32, string) {
	n, identifier := 0, false
	for ; n < len(path) && path[n] != '/'; n++ {
		identifier = identifier || '0' <= path[n] && path[n] <= '9'
	}
	switch {
	case identifier:
		h = fnv(h, "/0")
	case n > 0:
		h = fnv(fnv(h, "/"), path[:n])
	}
	return h, path[n:]
}

// fnv continues an FNV-1a hash; hash/fnv would allocate on every call.
func fnv(h uint32, s string) uint32 {
	for i := range len(s) {
		h = (h ^ uint32(s[i])) * 16777619
	}
	return h
}

func (r *Route) exact() uint32 { return r[len(r)-1] }

// Depth returns which of path's segments is the budget's name, from 1, or 0.
func Depth(name, path string) int {
	depth := 0
	for segment := range strings.SplitSeq(strings.TrimPrefix(path, "/"), "/") {
		if depth++; depth > routeDepth {
			break
		}
		if name != "" && strings.EqualFold(segment, name) {
			return depth
		}
	}
	return 0
}

// Routes learns which budgets each route draws on. The zero value knows none.
type Routes struct {
	sets  map[uint32]Set
	limit [MaxBudgets]int64
	depth [MaxBudgets]uint8
}

// Describe says how large budget i is and, if it is named after a segment of
// its path, how deep that lies. Such a budget binds nothing outside it.
func (rs *Routes) Describe(i int, limit int64, depth int) {
	rs.limit[i], rs.depth[i] = limit, uint8(min(max(depth, 0), routeDepth))
}

// Lookup returns the budgets that r was seen to draw on, and true; or those of
// the known route with the longest prefix in common.
func (rs *Routes) Lookup(r *Route) (set Set, seen bool) {
	for i := len(r) - 1; i >= 0; i-- {
		if set, ok := rs.sets[r[i]]; ok {
			return set, i == len(r)-1
		}
	}
	return 0, false
}

// Learn records that r drew on set, and reports whether that was unexpected.
// Sets add up, since a reply may state only the budget that is nearest to spent.
func (rs *Routes) Learn(r *Route, set Set) (surprise bool) {
	expected, seen := rs.Lookup(r)
	if seen {
		if set |= expected; set == expected {
			return false
		}
	}
	if rs.sets == nil || len(rs.sets) >= maxRoutes {
		rs.sets = make(map[uint32]Set)
	}
	rs.sets[r.exact()] = set
	for depth, prefix := range r[:len(r)-1] {
		// Where routes disagree, the larger budget is the general one.
		if wide := rs.reaching(set, depth); wide != 0 && rs.largest(wide) >= rs.largest(rs.sets[prefix]) {
			rs.sets[prefix] = wide
		}
	}
	return set != expected
}

// Forget removes budget i from every route.
func (rs *Routes) Forget(i int) {
	for r, set := range rs.sets {
		rs.sets[r] = set &^ (1 << i)
	}
}

// reaching returns those of set that can bind a prefix of the given depth.
func (rs *Routes) reaching(set Set, depth int) Set {
	for i, d := range rs.depth {
		if int(d) > depth {
			set &^= 1 << i
		}
	}
	return set
}

func (rs *Routes) largest(set Set) (limit int64) {
	for i, n := range rs.limit {
		if set&(1<<i) != 0 {
			limit = max(limit, n)
		}
	}
	return limit
}
