"use strict";

const $ = (selector) => document.querySelector(selector);
const formatCount = (count) => count.toLocaleString("en");

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}
