package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/weir/weir"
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
		if chosen[i], err = o.find(all, typed); err != nil {
			return nil, err
		}
	}
	return chosen, nil
}

// find returns the entry whose key is what was typed, as status shows it or as
// it is. Failing that, it allows for case, outer space, and a URL for its host.
func (o *options) find(entries []fleet.Entry, typed string) (fleet.Entry, error) {
	for _, key := range []string{unquote(typed), typed} {
		if i := slices.IndexFunc(entries, func(e fleet.Entry) bool { return e.Key == key }); i >= 0 {
			return entries[i], nil
		}
	}
	key, err := intended(typed)
	if err != nil {
		return fleet.Entry{}, err
	}
	var near []fleet.Entry
	if unquote(typed) == typed { // quotes mean exactly this key
		near = slices.DeleteFunc(slices.Clone(entries), func(e fleet.Entry) bool { return !strings.EqualFold(e.Key, key) })
	}
	switch {
	case len(near) == 1:
		return near[0], nil
	case len(near) > 1:
		return fleet.Entry{}, fmt.Errorf("%s could be %s or %s", show(key), show(near[0].Key), show(near[1].Key))
	case o.unseen:
		return fleet.Entry{Key: key}, nil
	}
	return fleet.Entry{}, fmt.Errorf("no key %s under the prefix %q; weir status lists them", show(key), o.prefix)
}

// intended returns the key that was most likely meant. Of a URL it keeps only
// the host, since the rest may be secret and a key is printed and stored.
func intended(typed string) (string, error) {
	if key := unquote(typed); key != typed {
		return key, nil
	}
	if typed = strings.TrimSpace(typed); !strings.Contains(typed, "://") {
		return typed, nil
	}
	u, err := url.Parse(typed)
	if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return "", errors.New("only an http or https URL names a key; the address of Redis goes after -redis")
	}
	return weir.ByHost(&http.Request{URL: u}), nil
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
