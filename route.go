package weir

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/queue"
	"github.com/weir/weir/quota"
)

// A Route says how to treat the requests that match a pattern.
type Route struct {
	// Pattern is written as for [http.ServeMux], as in "GET /search/" or
	// "POST api.example.com/v1/charges/{id}". A host is in lower case, and
	// matches on any port. Where a ServeMux would redirect, from "/search" to
	// "/search/" for instance, the request matches the pattern that it would be
	// led to, and is sent unchanged.
	Pattern string

	// Limits hold together with Config.Limits. They are counted for each key,
	// across its partitions. Without any, the route adds none.
	Limits []quota.Limit

	// Costs maps units to what each call takes of them, as [WithCost] does.
	// Without any, a call costs one request.
	Costs map[string]int64

	// Priority applies unless [WithPriority] gives another. Zero is
	// [queue.Normal].
	Priority queue.Priority

	// Bypass hands requests straight to Config.Base, even after Close: they are
	// not paced, retried, counted or reported, and their errors are Base's own.
	// It excludes the other settings.
	Bypass bool
}

// A route is a Route ready for use. The zero route changes nothing.
type route struct {
	pattern  string
	limited  *admit.Route // nil if it has no limits
	costs    []admit.Cost
	priority queue.Priority
	bypass   bool
}

type router struct {
	mux       *http.ServeMux // nil if there are no routes
	byPattern map[string]*route
	unmatched route
}

func newRouter(routes []Route) (*router, error) {
	if len(routes) == 0 {
		return &router{}, nil
	}
	r := &router{mux: http.NewServeMux(), byPattern: make(map[string]*route, len(routes))}
	for i, spec := range routes {
		compiled, err := spec.compile()
		if err == nil {
			err = r.add(spec.Pattern, routes[:i])
		}
		if err != nil {
			return nil, fmt.Errorf("Routes[%d].%w", i, err)
		}
		r.byPattern[spec.Pattern] = compiled
	}
	return r, nil
}

// add registers a pattern. The mux's own text for a conflict cites lines of
// this file, so the earlier route at fault is found and named instead.
func (r *router) add(pattern string, earlier []Route) error {
	if slip := slipIn(pattern); slip != "" {
		return fieldError("Pattern", fmt.Sprintf("%q", pattern), slip)
	}
	if err := register(http.NewServeMux(), pattern); err != nil {
		return fieldError("Pattern", fmt.Sprintf("%q", pattern), err.Error())
	}
	if register(r.mux, pattern) == nil {
		return nil
	}
	rival := slices.IndexFunc(earlier, func(other Route) bool {
		return register(http.NewServeMux(), other.Pattern, pattern) != nil
	})
	return fieldError("Pattern", fmt.Sprintf("%q", pattern),
		fmt.Sprintf("it conflicts with Routes[%d]: some requests match both, and neither is more specific", rival))
}

// register turns the mux's panic into an error.
func register(mux *http.ServeMux, patterns ...string) (err error) {
	defer func() {
		if v := recover(); v != nil {
			err = fmt.Errorf("%v", v)
		}
	}()
	for _, pattern := range patterns {
		mux.Handle(pattern, http.NotFoundHandler())
	}
	return nil
}

// slipIn says what keeps a pattern from matching the requests that were meant,
// or returns "". The mux would accept most of these slips.
func slipIn(pattern string) string {
	head, path, _ := strings.Cut(pattern, "/")
	i := strings.LastIndexAny(head, " \t") + 1
	switch method, host := head[:i], head[i:]; {
	case method != strings.ToUpper(method):
		return "its method must be in upper case"
	case host != matchableHost(host):
		return "its host must be in lower case, with no scheme, port or trailing dot"
	case strings.ContainsAny(path, "?# \t"):
		return `its path cannot hold a query or a space; escape a literal one, as in "%20"`
	case strings.Contains(path, "*"), strings.Contains("/"+path, "/:"):
		return `write a wildcard as "{name}", or end in "/" to match all below`
	}
	return ""
}

func matchableHost(host string) string {
	if strings.Contains(host, ":") {
		if _, port, err := net.SplitHostPort(host); err == nil {
			host = host[:len(host)-len(port)-1]
		}
	}
	return strings.TrimSuffix(strings.ToLower(host), ".")
}

// match returns the request's route, which is never nil.
func (r *router) match(req *http.Request) *route {
	if r.mux == nil {
		return &r.unmatched
	}
	// The mux expects a server's request, whose host is not in its URL. It
	// names a pattern even where its handler would be a redirect.
	_, pattern := r.mux.Handler(&http.Request{
		Method: cmp.Or(req.Method, http.MethodGet),
		Host:   matchableHost(req.URL.Host),
		URL:    req.URL,
	})
	return cmp.Or(r.byPattern[pattern], &r.unmatched)
}

func (r Route) compile() (*route, error) {
	switch {
	case r.Bypass && (len(r.Limits) > 0 || len(r.Costs) > 0 || r.Priority != queue.Normal):
		return nil, fieldError("Bypass", "set", "it excludes Limits, Costs and Priority")
	case r.Priority < queue.Low || r.Priority > queue.High:
		return nil, fieldError("Priority", r.Priority.String(), "it must be queue.Low, queue.Normal or queue.High")
	}
	if err := validateLimits("Limits", r.Limits); err != nil {
		return nil, err
	}
	compiled := &route{pattern: r.Pattern, priority: r.Priority, bypass: r.Bypass}
	if len(r.Limits) > 0 {
		compiled.limited = &admit.Route{Pattern: r.Pattern, Limits: slices.Clone(r.Limits)}
	}
	for i, unit := range slices.Sorted(maps.Keys(r.Costs)) {
		field, n := fmt.Sprintf("Costs[%q]", unit), r.Costs[unit]
		// A cost is valid if a limit could count it.
		limit := quota.PerSecond(n)
		limit.Unit = unit
		if err := limit.Validate(); err != nil {
			return nil, fmt.Errorf("%s is %d, which no limit could count: %w", field, n, err)
		}
		compiled.costs = mergeCosts(compiled.costs, []admit.Cost{{Unit: resolveUnit(unit), N: n}})
		if len(compiled.costs) == i {
			return nil, fieldError(field, "set", "another entry spells the same unit")
		}
	}
	return compiled, nil
}
