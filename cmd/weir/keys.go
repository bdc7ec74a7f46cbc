package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/fleet"
)

// choose returns the entries of the keys that were named, or all if none was.
func (o *options) choose(ctx context.Context, f *fleet.Fleet) ([]fleet.Entry, error) {
	all, err := f.List(ctx)
	if err != nil || len(o.keys) == 0 {
		return all, err
	}
	chosen := make([]fleet.Entry, len(o.keys))
	for i, typed := range o.keys {
		switch found := match(all, typed); {
		case len(found) == 1:
			chosen[i] = found[0]
		case len(found) > 1:
			return nil, fmt.Errorf("%s could be %s or %s", show(typed), show(found[0].Key), show(found[1].Key))
		case o.unseen:
			chosen[i].Key = unquote(typed)
		case strings.Contains(typed, "://"):
			// It is not quoted, since it may have a password.
			return nil, errors.New("a URL names no key; give a host, and the address of Redis to -redis")
		default:
			return nil, fmt.Errorf("no key %s under the prefix %q; weir status lists them", show(typed), o.prefix)
		}
	}
	return chosen, nil
}

// match returns the entry whose key is what was typed, as status shows it or as
// it is. Failing that, it returns all that differ only in case or outer space.
func match(entries []fleet.Entry, typed string) []fleet.Entry {
	for _, key := range []string{unquote(typed), typed} {
		if i := slices.IndexFunc(entries, func(e fleet.Entry) bool { return e.Key == key }); i >= 0 {
			return entries[i : i+1]
		}
	}
	return slices.DeleteFunc(slices.Clone(entries), func(e fleet.Entry) bool {
		return !strings.EqualFold(e.Key, strings.TrimSpace(typed))
	})
}

// show returns a name as it is if it is plainly one word, and otherwise as a Go
// string, so that it can neither command a terminal nor pass for another line.
func show(name string) string {
	if quoted := strconv.Quote(name); name == "" || strings.Contains(name, " ") || quoted[1:len(quoted)-1] != name {
		return quoted
	}
	return name
}

// unquote undoes show.
func unquote(typed string) string {
	if name, err := strconv.Unquote(typed); err == nil && typed[0] == '"' {
		return name
	}
	return typed
}
