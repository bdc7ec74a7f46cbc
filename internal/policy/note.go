// Package policy decides what a server's replies mean for the calls that
// follow: how fast to go, how long to stop, and when to give up on it.
//
// Everything here is a plain value with no clock, lock or I/O. Instants are on
// the store's clock, so that one replica can take up where another left off.
package policy

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"

	"github.com/weir/weir/internal/store"
)

// Micros is the store's unit of time.
type Micros = store.Micros

// KeyNote is what a fleet shares about a key.
type KeyNote struct {
	Circuit Circuit `json:"circuit,omitzero"`
	Paused  Micros  `json:"paused,omitzero"` // an operator allows no calls until then
}

// Note is what a fleet shares about a partition.
type Note struct {
	Backoff Backoff   `json:"backoff,omitzero"`
	Pace    Pace      `json:"pace,omitzero"`
	Circuit Circuit   `json:"circuit,omitzero"`
	Budgets []Listing `json:"budgets,omitzero"`
}

// A Listing tells other replicas that a budget exists, and where it was seen.
type Listing struct {
	Identity
	Limit int64 `json:"limit,omitzero"`
	Route Route `json:"route"`
	Depth int   `json:"depth,omitzero"` // see [Routes.Describe]
}

// Identity tells a server's budgets apart.
type Identity struct {
	Name   string `json:"name,omitzero"`
	Unit   string `json:"unit,omitzero"` // "": requests
	Window Micros `json:"window,omitzero"`
	// Size is the limit of a budget that has neither name nor window, which
	// is all that sets one endpoint's apart from another's.
	Size int64 `json:"size,omitzero"`
}

// Shared is state that is kept in the store.
type Shared interface{ KeyNote | Note | Budget }

// envelope versions what is stored. A release may add fields, which older ones
// ignore; it may not change what one means.
type envelope[T Shared] struct {
	Version int `json:"v"`
	State   T   `json:"state"`
}

// Encode returns the stored form of v.
func Encode[T Shared](v T) string {
	// Only an infinity could fail, and then the state is better forgotten.
	data, _ := json.Marshal(envelope[T]{1, v})
	return string(data)
}

// Decode reads what Encode wrote. Anything else reads as knowing nothing.
func Decode[T Shared](data string) T {
	var e envelope[T]
	if json.Unmarshal([]byte(data), &e) != nil {
		e = envelope[T]{}
	}
	return e.State
}

// CounterName returns the name of a budget's counter within a partition's
// scope. It is a digest, since the server chose the words.
func CounterName(scope string, id Identity) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %.0f %d", id.Name, id.Unit, id.Window, id.Size))
	return fmt.Sprintf("%s/budget/%x", scope, sum[:6])
}
