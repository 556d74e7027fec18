// Calls the gRPC API as JSON. The types in `api` are generated from the .proto files.

import { key } from "./session.js";

/** @typedef {{ signal?: AbortSignal, secret?: string | null }} Options */

/** @type {api.Role[]} */
const ROLES = ["reader", "voter", "developer", "admin"];

export class ApiError extends Error {
  /**
   * @param {number} status 0 if there was no answer
   * @param {string} message
   * @param {string | null} [field]
   */
  constructor(status, message, field = null) {
    super(message);
    this.status = status;
    this.field = field;
  }
}

/** @type {(platform: api.PlatformInfo, role: api.Role) => boolean} */
export const may = (platform, role) => ROLES.indexOf(platform.caller?.role ?? "reader") >= ROLES.indexOf(role);

/**
 * This only decides which buttons to show. The server enforces the permissions.
 * @type {(platform: api.PlatformInfo, developer: string | undefined) => boolean}
 */
export function owns(platform, developer) {
  const [caller, owner] = [platform.caller?.name, developer].map((it) => it?.trim().toLowerCase());
  return may(platform, "admin") || (may(platform, "developer") && caller === owner);
}

/** @type {(platform: api.PlatformInfo, submission: api.Submission) => boolean} */
export const mayChange = (platform, submission) => owns(platform, submission.spec?.developer);

/** An idempotency key for a call. It avoids `randomUUID`, which exists only under HTTPS. */
export const requestId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** @type {(method: string, request: unknown, options?: Options) => Promise<Response>} */
async function post(method, request, { signal, secret = key } = {}) {
  const headers = { "content-type": "application/json", ...(secret && { authorization: `Bearer ${secret}` }) };
  const sent = fetch(`/gauntlet.v1.${method}`, { method: "POST", headers, body: JSON.stringify(request), signal });
  const response = await sent.catch(() => Promise.reject(new ApiError(0, "The platform does not answer.")));
  if (response.ok) return response;
  // A proxy's own error page is not JSON.
  const { error } = await response.json().catch(() => ({}));
  throw new ApiError(response.status, error?.message ?? `The answer was HTTP ${response.status}.`, error?.param);
}

/**
 * @template {keyof api.Calls} Method
 * @param {Method} method
 * @param {api.Given<api.Calls[Method]["request"]>} request
 * @param {Options} [options]
 * @returns {Promise<api.Calls[Method]["reply"]>}
 */
export async function call(method, request, options) {
  const reply = await (await post(method, request, options)).json();
  options?.signal?.throwIfAborted();
  return reply;
}

/**
 * @template {keyof api.Calls} Method
 * @param {Method} method
 * @param {api.Given<api.Calls[Method]["request"]>} request
 * @param {Options} [options]
 * @returns {AsyncGenerator<api.Calls[Method]["reply"]>}
 */
export async function* stream(method, request, options) {
  const reader = (await post(method, request, options)).body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; (piece = (await reader?.read())?.value) !== undefined;) {
    const lines = (unfinished + piece).split("\n");
    unfinished = lines.pop() ?? "";
    for (const { result, error } of lines.map((line) => JSON.parse(line))) {
      options?.signal?.throwIfAborted();
      if (error) throw new ApiError(error.param ? 400 : 500, error.message, error.param);
      yield result;
    }
  }
}

/**
 * @template {keyof api.Calls} Method
 * @param {Method} method
 * @param {api.Given<api.Calls[Method]["request"]>} request
 * @returns {Promise<api.Calls[Method]["reply"][]>}
 */
export async function allPages(method, request) {
  const pages = [];
  let page_token = "";
  do {
    const page = await (await post(method, { ...request, page_size: 1000, page_token })).json();
    pages.push(page);
    page_token = page.next_page_token;
  } while (page_token);
  return pages;
}
